#!/usr/bin/env python3
"""Times the loading of a text, as each kind of data file, at one size and at ten times that size."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

RUNS = 3


def measure(command: list[str]) -> tuple[float, float]:
    """The median seconds of processor time, and the peak resident MB."""
    seconds = []
    for _ in range(RUNS):
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        seconds.append(usage.ru_utime + usage.ru_stime)
        if status != 0:
            sys.exit(f"{' '.join(command)} failed")
    return statistics.median(seconds), usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def conversations(text: str) -> str:
    """Each four paragraphs become a chat of two replies."""
    paragraphs = text.split("\n\n")
    rows = []
    for start in range(0, len(paragraphs) - 3, 4):
        turns = zip(("user", "assistant") * 2, paragraphs[start : start + 4], strict=True)
        rows.append(
            json.dumps({"messages": [{"role": role, "content": said} for role, said in turns]}) + "\n"
        )
    return "".join(rows)


def write(path: Path, pieces: Iterable[str]) -> str:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(pieces)
    return str(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--anegrad", default="build/anegrad")
    parser.add_argument("--model", required=True, help="a folder with a tokenizer and a chat template")
    parser.add_argument("--data", type=Path, required=True, help="a text file")
    parser.add_argument("--copies", type=int, default=10, help="how many copies of it make the smaller size")
    args = parser.parse_args()

    text = args.data.read_text(encoding="utf-8")
    results: dict[str, list[str]] = {}
    with tempfile.TemporaryDirectory() as folder:
        for copies in (args.copies, 10 * args.copies):
            plain = write(Path(folder, "text.txt"), [text] * copies)
            chats = write(Path(folder, "chats.jsonl"), [conversations(text)] * copies)
            tokens = str(Path(folder, "tokens"))
            as_bytes = [args.anegrad, "data", "--seq", "4096", "--data"]
            as_tokens = [args.anegrad, "data", "--model", args.model, *as_bytes[2:]]
            subprocess.run([*as_tokens, plain, "--out", tokens], stdout=subprocess.DEVNULL, check=True)
            for name, command in {
                "Text, as bytes": [*as_bytes, plain],
                "Text, with the tokenizer": [*as_tokens, plain],
                "JSONL conversations": [*as_tokens, chats],
                "Token file": [*as_tokens, tokens],
            }.items():
                seconds, megabytes = measure(command)
                results.setdefault(name, []).append(f"{seconds:.2f} s, {megabytes:.0f} MB")

    size = args.copies * args.data.stat().st_size / 2**20
    print(f"| Data | {size:.0f} MB of text | {10 * size:.0f} MB |\n|---|---|---|")
    for name, cells in results.items():
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
