"""Runs anegrad and its peers by turns, and prints the tables of docs/performance.md.

Usage: python tests/bench/compare.py [--runs N] [--chats N] [ROW...]

It needs an idle machine, a release build in build/ (or $ANEGRAD_BUILD), and the packages that
`tests/run.sh tools` installs. peer_llama.py measures decoding and prefill.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

from chats import N_CHATS, write_chats

HERE = Path(__file__).resolve().parent
BUILD = Path(os.environ.get("ANEGRAD_BUILD", HERE.parents[1] / "build"))
CONFIGS = HERE.parents[1] / "examples/configs"
PUBLISHED_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL_FILES = ["config.json", "generation_config.json", "model.safetensors"]
MODEL_FILES += ["tokenizer.json", "tokenizer_config.json"]
TORCH_ON_AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
# AdamW reads a gradient, two moments and a weight, writes the last three, and writes a 16-bit copy.
OPTIMIZER_BYTES = {"bf16": 30, "fp32": 28}


@dataclass
class Row:
    config: str | None  # None is the published model
    batch: int
    seq: int
    steps: int
    precision: str | None = None  # None is the processor's fastest
    lora_rank: int = 0
    is_avx2: bool = False  # holds both sides to AVX2
    changes: dict[str, int] = field(default_factory=dict)


def sizes(dim: int, hidden: int, heads: int, kv_heads: int) -> dict[str, int]:
    keys = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
    return dict(zip(keys, (dim, hidden, heads, kv_heads), strict=True))


ROWS = {
    "tiny": Row("tiny", 12, 64, 60),
    "layer768": Row("layer768", 1, 512, 24),
    "stories110m": Row("stories110m", 1, 256, 7),
    "stories110m-x4": Row("stories110m", 4, 256, 5),
    "qwen3-0.6b": Row("qwen3-0.6b", 1, 256, 5),
    "lora": Row(None, 1, 512, 5, lora_rank=16),
    "stories110m-fp32": Row("stories110m", 1, 256, 5, precision="fp32"),
    "stories110m-avx2": Row("stories110m", 1, 256, 5, precision="fp32", is_avx2=True),
    "width640": Row("layer768", 3, 200, 8, changes=sizes(640, 1720, 10, 2) | {"num_hidden_layers": 3}),
    "width576": Row("layer768", 1, 512, 24, changes=sizes(576, 1536, 9, 3)),
    "width896": Row("layer768", 1, 512, 16, changes=sizes(896, 4864, 14, 2)),
    "seq100": Row("layer768", 1, 100, 40),
    "seq2048": Row("layer768", 1, 2048, 8),
}


CHAT_ROWS = {"chats": False, "chats-system": True}  # whether each chat has the long system prompt


def fastest_precision() -> str:
    """Without instructions for it, bf16 is slower than fp32 for both sides."""
    return "bf16" if "avx512_bf16" in Path("/proc/cpuinfo").read_text() else "fp32"


def run_json(*words: object, **environment: str) -> Any:
    command = [str(word) for word in words]
    done = subprocess.run(command, capture_output=True, text=True, check=False, env=os.environ | environment)
    if done.returncode:
        sys.exit(f"{words[0]} failed:\n{done.stderr}")
    return json.loads(done.stdout)


def published_model() -> Path:
    from huggingface_hub import hf_hub_download

    paths = [hf_hub_download(PUBLISHED_MODEL, name) for name in MODEL_FILES]
    return Path(paths[0]).parent


def source_of(row: Row, scratch: Path) -> Path:
    if row.config is None:
        return published_model()
    config = json.loads((CONFIGS / f"{row.config}.json").read_text()) | row.changes
    config["max_position_embeddings"] = max(config["max_position_embeddings"], row.seq)
    (scratch / "config.json").write_text(json.dumps(config))
    return scratch / "config.json"


def compare_training(name: str, row: Row, n_runs: int, scratch: Path) -> None:
    source, out, precision = source_of(row, scratch), scratch / "out", row.precision or fastest_precision()
    shared = ["--data", scratch / "text.txt", "--batch", row.batch, "--seq", row.seq, "--steps", row.steps]
    shared += ["--lora-rank", row.lora_rank] if row.lora_rank else []
    command = [BUILD / "anegrad", "train", "--model" if source.is_dir() else "--config", source, *shared]
    command += ["--device", "cpu", "--precision", precision, "--val-fraction", 0, "--keep", 0, "--json"]
    command += ["--sample-tokens", 0]
    peer_command = [sys.executable, HERE / "peer_torch.py", "--config", source, *shared, "--mode", precision]
    isa = ["--isa", "avx2"] if row.is_avx2 else []

    plan = run_json(*command, "--dry-run")
    ours, theirs, floors = [], [], []
    for _ in range(n_runs):
        ours.append(run_json(*command, *isa, "--out", out))
        shutil.rmtree(out)
        theirs.append(run_json(*peer_command, **(TORCH_ON_AVX2 if row.is_avx2 else {})))
        limits = run_json(BUILD / "tests/bench/bench_limits", *isa)
        floors.append(
            1e-6 * plan["flops_per_step"] / limits[f"{precision}_gflops"]
            + 1e-6 * plan["trainable_parameters"] * OPTIMIZER_BYTES[precision] / limits["gb_per_s"]
        )
    ms, peer_ms = (median(run["ms_per_step"] for run in runs) for runs in (ours, theirs))
    mb, peer_mb = (median(run["peak_rss_mb"] for run in runs) for runs in (ours, theirs))
    floor = median(floors)
    ratios = [peer["ms_per_step"] / run["ms_per_step"] for run, peer in zip(ours, theirs, strict=True)]
    ratio = f"{peer_ms / ms:.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
    speed = f"{ms:.1f} | {peer_ms:.1f} | {ratio} | {floor:.1f} | {floor / ms:.0%}"
    memory = f"{mb:.0f} | {peer_mb:.0f} | {mb / peer_mb:.2f}x"
    print(f"| {name}, {precision} | {row.batch} x {row.seq} | {speed} | {memory} |", flush=True)


def compare_chats(name: str, n_chats: int, n_runs: int, scratch: Path) -> None:
    """One epoch of LoRA, four chats to a step. The peer first tries each batch size."""
    data, out, precision = scratch / "chats.jsonl", scratch / "out", fastest_precision()
    write_chats(data, CHAT_ROWS[name], n_chats)
    shared = ["--model", published_model(), "--data", data, "--lora-rank", 16]
    command = [BUILD / "anegrad", "train", *shared, "--accum", 4, "--epochs", 1, "--device", "cpu", "--json"]
    command += ["--val-fraction", 0, "--keep", 0, "--sample-tokens", 0, "--out", out]

    def peer(batch: int) -> Any:
        cut = ["--batch", batch, "--accum", 4 // batch]
        return run_json(sys.executable, HERE / "peer_lora.py", *shared, "--mode", precision, *cut)

    trials = {batch: peer(batch) for batch in (1, 2, 4)}
    batch = min(trials, key=lambda size: trials[size]["seconds"])
    theirs = [trials[batch]]
    ours: dict[int, list[Any]] = {1024 if CHAT_ROWS[name] else 512: [], 4096: []}
    for turn in range(n_runs):
        theirs += [peer(batch)] if turn else []
        for seq, runs in ours.items():
            runs.append(run_json(*command, "--seq", seq))
            shutil.rmtree(out)
    peer_seconds, peer_mb = (median(run[key] for run in theirs) for key in ("seconds", "peak_rss_mb"))
    for seq, runs in ours.items():
        rate, mb = (median(run[key] for run in runs) for key in ("tokens_per_s", "peak_rss_mb"))
        seconds = theirs[0]["tokens"] / rate
        speed = f"{seconds:.1f} | {peer_seconds:.1f} at batch {batch} | {peer_seconds / seconds:.2f}x"
        memory = f"{mb:.0f} | {peer_mb:.0f} | {mb / peer_mb:.2f}x"
        print(
            f"| {name}, {theirs[0]['tokens']} tokens, {precision} | {seq} | {speed} | {memory} |", flush=True
        )


def compare_batches(n_runs: int, scratch: Path) -> None:
    """New tokens a second of `generate --data`, prefill included: 16 prompts at once, and one by one."""
    data, out = scratch / "prompts.txt", scratch / "answers.jsonl"
    data.write_text("".join(f"Chapter {n}. It was a long story, and\n" for n in range(16)))
    command = [BUILD / "anegrad", "generate", "--model", published_model(), "--data", data, "--out", out]
    rates: dict[int, list[float]] = {1: [], 16: []}
    for _ in range(n_runs):
        for batch, runs in rates.items():
            runs.append(run_json(*command, "--batch", batch, "--max-tokens", 48, "--json")["tokens_per_s"])
            out.unlink()
    one, many = median(rates[1]), median(rates[16])
    print(f"\nOne prompt: {one:.0f} tokens/s. Sixteen: {many:.0f} tokens/s, {many / one:.2f}x.")


def compare_matmuls(n_runs: int) -> None:
    runs = [run_json(BUILD / "tests/bench/bench_limits", "gemm") for _ in range(n_runs)]
    limits = {key: median(run[key] for run in runs) for key in ("bf16_gflops", "fp32_gflops", "gb_per_s")}
    print(f"\nLimits: {limits}\n\n| Matmul | GFLOP/s | Of the peak | Over one thread |\n|---|---|---|---|")
    for tries in zip(*(run["products"] for run in runs), strict=True):
        rate, alone = (median(one[key] for one in tries) for key in ("gflops", "one_thread"))
        share = rate / limits["bf16_gflops"]
        print(f"| {tries[0]['name']} | {rate:.0f} | {share:.0%} | {rate / alone:.2f}x |")


def main() -> None:
    known = [*ROWS, *CHAT_ROWS, "gemm", "batches"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", help=f"all by default: {', '.join(known)}")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--chats", type=int, default=N_CHATS, help="in the epoch of the chat rows")
    args = parser.parse_args()
    names = args.rows or known
    if unknown := set(names) - set(known):
        parser.error(f"there is no row {', '.join(sorted(unknown))}")
    for variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(variable, None)

    print("| Work | Tokens | ms | PyTorch | Speed | Floor | Of the limit | MB | PyTorch | Memory |")
    print("|---" * 10 + "|")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        (scratch / "text.txt").write_text("".join(random.Random(1).choices("etaoin shrdlu\n", k=200_000)))
        for name in names:
            if name in ROWS:
                compare_training(name, ROWS[name], args.runs, scratch)
        if set(names) & set(CHAT_ROWS):
            print("\n| Work | --seq | Seconds | PEFT | Speed | MB | PEFT | Memory |\n" + "|---" * 8 + "|")
        for name in names:
            if name in CHAT_ROWS:
                compare_chats(name, args.chats, args.runs, scratch)
        if "gemm" in names:
            compare_matmuls(args.runs)
        if "batches" in names:
            compare_batches(args.runs, scratch)


if __name__ == "__main__":
    main()
