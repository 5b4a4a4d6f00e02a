"""Tokens per second of one rank against several, each on one thread, over TCP on loopback.

usage: python tests/bench/ranks.py [--ranks 2] [--rounds 5] [--steps 6]
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
LOOPBACK = {"oob_tcp_if_include": "lo", "pml": "ob1", "btl": "self,tcp", "btl_tcp_if_include": "lo"}


def launcher(n_ranks: int) -> list[str]:
    if n_ranks == 1:
        return []
    settings = [word for name, value in LOOPBACK.items() for word in ("--mca", name, value)]
    return ["mpirun", "--allow-run-as-root", "--oversubscribe", *settings, "-np", str(n_ranks)]


def tokens_per_s(n_ranks: int, options: argparse.Namespace) -> float:
    """Of the median whole step, with the exchange and the optimizer."""
    command = Path(os.environ.get("ANEGRAD_BUILD", ROOT / "build")) / "anegrad"
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder) / "text.txt"
        data.write_text("".join(random.Random(0).choices("abcdefgh \n", k=200_000)))
        flags = {"config": options.config, "data": data, "out": Path(folder) / "out", "seq": options.seq}
        flags |= {"batch": options.batch, "steps": options.steps, "threads": 1, "val-fraction": 0, "keep": 0}
        words = [word for name, value in flags.items() for word in (f"--{name}", str(value))]
        done = subprocess.run(
            [*launcher(n_ranks), str(command), "train", *words, "--json"],
            capture_output=True,
            text=True,
            check=False,
        )
    if done.returncode:
        raise SystemExit(done.stderr)
    return float(json.loads(done.stdout)["tokens_per_s"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", type=Path, default=ROOT / "examples/configs/layer768.json")
    for name, default in {"ranks": 2, "rounds": 5, "steps": 6, "batch": 16, "seq": 512}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()

    rounds = []
    for _ in range(options.rounds):
        one, several = tokens_per_s(1, options), tokens_per_s(options.ranks, options)
        print(f"1 rank {one:8.0f} tokens/s   {options.ranks} ranks {several:8.0f}   {several / one:.2f}x")
        rounds.append((one, several))
    one, several = (statistics.median(column) for column in zip(*rounds, strict=True))
    print(f"medians: {one:.0f} and {several:.0f} tokens/s, {several / one:.2f}x")


if __name__ == "__main__":
    main()
