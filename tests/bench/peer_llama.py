"""Runs anegrad and llama.cpp by turns on the same GGUF files, and prints the table of tokens/s.

Usage: python tests/bench/peer_llama.py --llama-bench PATH [--runs N] FILE.gguf...

It needs an idle machine, a release build in build/ (or $ANEGRAD_BUILD), and a llama-bench that was built for
this processor. Each figure is the median of the runs. Both sides take one thread for each core.
"""

import argparse
from pathlib import Path
from statistics import median

from compare import BUILD, run_json

TOKENS = {"decode": 128, "prefill": 512}
SEQUENCES = 16


def run_ours(model: Path, work: str, n_sequences: int = 1) -> dict[str, float]:
    result: dict[str, float]
    result = run_json(BUILD / "tests/bench/bench_decode", model, work, TOKENS[work], n_sequences, 1)
    return result


def run_theirs(llama_bench: Path, model: Path, work: str, n_threads: float) -> float:
    n_prompt, n_generated = (TOKENS[work], 0) if work == "prefill" else (0, TOKENS[work])
    sizes = ["-p", n_prompt, "-n", n_generated, "-t", n_threads]
    return float(run_json(llama_bench, "-m", model, *sizes, "-r", 1, "-o", "json")[0]["avg_ts"])


def compare(llama_bench: Path, model: Path, n_runs: int) -> list[str]:
    cells, alone = [model.stem], 0.0
    for work in TOKENS:
        ours, theirs = [], []
        for _ in range(n_runs):
            result = run_ours(model, work)
            ours.append(result["tokens_per_s"])
            theirs.append(run_theirs(llama_bench, model, work, result["threads"]))
        rate, peer_rate = median(ours), median(theirs)
        alone = rate if work == "decode" else alone
        cells += [f"{rate:.0f}", f"{peer_rate:.0f}", f"{rate / peer_rate:.2f}x"]
    together = median(run_ours(model, "decode", SEQUENCES)["tokens_per_s"] for _ in range(n_runs))
    return [*cells, f"{together:.0f}", f"{together / alone:.1f}x"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--llama-bench", type=Path, required=True)
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    heads = ["File"]
    for work, n_tokens in TOKENS.items():
        heads += [f"{work.capitalize()} {n_tokens}", "llama.cpp", "Speed"]
    heads += [f"{SEQUENCES} sequences", "Over one"]
    print(f"| {' | '.join(heads)} |\n{'|---' * len(heads)}|")
    for model in args.models:
        print(f"| {' | '.join(compare(args.llama_bench, model, args.runs))} |", flush=True)


if __name__ == "__main__":
    main()
