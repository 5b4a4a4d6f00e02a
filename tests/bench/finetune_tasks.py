"""Tries the defaults of `anegrad finetune`, and others, on small tasks that have one right answer.

usage: finetune_tasks.py MODEL FOLDER [FLAG...]
Each task gets FOLDER/TASK/train.jsonl, with 200 rows, and test.jsonl, with 40 other prompts. The flags go to
`finetune` and `eval`. It prints the table of docs/finetuning.md: the test rows' exact match and loss.
"""

import calendar
import json
import random
import sys
from collections.abc import Callable
from pathlib import Path

from compare import BUILD, run_json

TRIALS = [[], ["--lr", "2e-4"], ["--epochs", "1"], ["--epochs", "1", "--lr", "5e-3"]]
TRIALS += [["--epochs", "1", "--batch", "16"]]
NAMES = ["Ada", "Boris", "Chen", "Dara", "Emil", "Farah", "Gus", "Hana"]
NAMES += ["Ivo", "June", "Kofi", "Lena", "Milo", "Nora", "Omar", "Pia"]
CITIES = ["Oslo", "Lima", "Cairo", "Perth", "Quito", "Riga"]
CITIES += ["Seoul", "Turin", "Delhi", "Porto", "Accra", "Bern"]
MONTHS = calendar.month_name[1:]
TEAMS = {
    "billing": ["invoice", "refund", "receipt", "payment"],
    "access": ["password", "login", "account", "passkey"],
    "shipping": ["parcel", "delivery", "courier", "package"],
}


def extract(draw: random.Random) -> tuple[str, str]:
    name, city, age = draw.choice(NAMES), draw.choice(CITIES), draw.randrange(18, 90)
    forms = [f"{name}, {age}, lives in {city}.", f"In {city} we met {name}, aged {age}."]
    return draw.choice(forms), json.dumps({"name": name, "age": age, "city": city})


def dates(draw: random.Random) -> tuple[str, str]:
    year, month, day = draw.randrange(1950, 2040), draw.randrange(12), draw.randrange(1, 29)
    forms = [f"{day} {MONTHS[month]} {year}", f"{MONTHS[month]} {day}, {year}"]
    return draw.choice(forms), f"{year}-{month + 1:02}-{day:02}"


def route(draw: random.Random) -> tuple[str, str]:
    team = draw.choice(list(TEAMS))
    thing, name = draw.choice(TEAMS[team]), draw.choice(NAMES)
    forms = [
        f"{name} asks about the {thing}.",
        f"My {thing} is a problem, says {name}.",
        f"Help {name}: {thing}!",
    ]
    return draw.choice(forms), team


def write(folder: Path, task: Callable[[random.Random], tuple[str, str]]) -> None:
    draw = random.Random(0)
    rows: dict[str, str] = {}
    while len(rows) < 240:
        rows.update([task(draw)])
    lines = [json.dumps({"prompt": prompt, "completion": answer}) + "\n" for prompt, answer in rows.items()]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "train.jsonl").write_text("".join(lines[:200]))
    (folder / "test.jsonl").write_text("".join(lines[200:]))


def score(model: str, data: Path, out: Path, trial: list[str], flags: list[str]) -> str:
    shared = ["--model", model, "--data", data, "--json", *flags]
    run_json(BUILD / "anegrad", "finetune", *shared, "--out", out, *trial)
    result = run_json(BUILD / "anegrad", "eval", *shared, "--adapter", out, "--exact-match")
    return f"{result['exact_match']:.0%}, {result['loss']:.2g}"


def main(model: str, folder: Path, flags: list[str]) -> None:
    tasks = (extract, dates, route)
    for task in tasks:
        write(folder / task.__name__, task)
    print("| Flags | " + " | ".join(task.__name__ for task in tasks) + " |\n|---|---|---|---|")
    for number, trial in enumerate(TRIALS):
        names = [task.__name__ for task in tasks]
        cells = [score(model, folder / name, folder / f"{name}-{number}", trial, flags) for name in names]
        print(f"| {' '.join(trial) or 'none'} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3:])
