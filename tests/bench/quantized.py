#!/usr/bin/env python3
"""The figures of docs/quantization.md.

loss    eval on GGUF files and with --quantize, against PyTorch on the dequantized weights. The model is of
        the Llama family, and PYTHONPATH has llama.cpp's gguf-py.
qlora   the speed and memory of LoRA with --quantize q4_0, against LoRA on the stored weights
large   the peak memory of one step of QLoRA on a 4B-parameter shape
"""

import argparse
import json
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
SEQ = 256


def run(args: argparse.Namespace, *words: object) -> Any:
    command = [str(word) for word in (args.anegrad, *words, "--device", "cpu", "--json")]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(done.stderr)
    return json.loads(done.stdout)


def train(args: argparse.Namespace, *flags: object) -> Any:
    with tempfile.TemporaryDirectory() as out:
        shape = ("--seq", 512, "--lora-rank", 16, "--val-fraction", 0, "--keep", 0)
        return run(args, "train", "--data", args.data, "--out", Path(out, "run"), *shape, *flags)


def load_dequantized(model: Any, path: Path) -> None:
    import gguf
    import torch

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    for name, weight in model.named_parameters():
        stored = tensors[names.get_name(name, try_suffixes=[".weight"])]
        values = torch.tensor(gguf.dequantize(stored.data, stored.tensor_type))
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # the file interleaves each head's halves
            values = values.view(-1, model.config.head_dim // 2, 2, values.shape[1]).transpose(1, 2)
        weight.data = values.reshape(weight.shape)


def loss(args: argparse.Namespace) -> None:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    text = args.data.read_text(encoding="utf-8")[: args.characters]
    ids = torch.tensor(AutoTokenizer.from_pretrained(args.model)(text).input_ids)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    print("| Weights | anegrad | PyTorch | Difference |\n|---|---|---|---|")
    for path in [None, *args.gguf]:
        if path:
            load_dequantized(model, path)
        with torch.no_grad():
            windows = [ids[None, first : first + SEQ + 1] for first in range(0, len(ids) - 1, SEQ)]
            total = sum(model(window, labels=window).loss.item() * (window.numel() - 1) for window in windows)
        expected = total / (len(ids) - 1)
        sources: dict[str, list[object]] = {
            path.name if path else "As stored": ["--model", path or args.model]
        }
        for name in ("q8_0", "q4_0"):  # which give the bytes of llama-quantize's file
            if path and path.stem.lower().endswith(name):
                sources[f"`--quantize {name}`"] = ["--model", args.model, "--quantize", name]
        with tempfile.NamedTemporaryFile("w", suffix=".txt", encoding="utf-8") as file:
            print(text, end="", file=file, flush=True)
            for name, source in sources.items():
                ours = run(args, "eval", *source, "--data", file.name, "--seq", SEQ)["loss"]
                print(f"| {name} | {ours:.4f} | {expected:.4f} | {ours / expected - 1:+.2%} |", flush=True)


def qlora(args: argparse.Namespace) -> None:
    """The weights' memory is their files' size, less what quantizing takes off the process's peak."""
    runs: dict[str, list[Any]] = {"none": [], "q4_0": []}
    for _ in range(args.runs):
        for name, results in runs.items():
            results.append(train(args, "--model", args.model, "--quantize", name, "--steps", args.steps))
    ms, peak = (
        {name: statistics.median(result[key] for result in results) for name, results in runs.items()}
        for key in ("ms_per_step", "peak_rss_mb")
    )
    stored = sum(path.stat().st_size for path in args.model.glob("*.safetensors")) / 2**20
    print("| Base | ms per step | Speed | Peak memory | Weights' memory |\n|---|---|---|---|---|")
    for name in runs:
        share = 1 - (peak["none"] - peak[name]) / stored
        print(
            f"| {name} | {ms[name]:.0f} | {ms['none'] / ms[name]:.2f} | {peak[name]:.0f} MB | {share:.2f} |"
        )


def large(args: argparse.Namespace) -> None:
    flags = ["--config", ROOT / "examples/configs/qwen3-4b.json", "--quantize", "q4_0", "--steps", 1]
    flags += ["--recompute"] if args.recompute else []
    expected, result = train(args, *flags, "--dry-run"), train(args, *flags)
    print(f"{expected['parameters']:,} parameters, in {result['precision']}")
    print(f"A peak of {result['peak_rss_mb']:.0f} MB; the dry run expected {expected['peak_rss_mb']:.0f} MB")


def main() -> None:
    jobs = {"loss": loss, "qlora": qlora, "large": large}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("--anegrad", default="build/anegrad")
    parser.add_argument("--data", type=Path, required=True, help="a text file")
    parser.add_argument("--model", type=Path, help="a Hugging Face folder, for loss and qlora")
    parser.add_argument("--gguf", type=Path, nargs="*", default=[], help="that model's files, for loss")
    parser.add_argument("--characters", type=int, default=6000, help="of the text, for loss")
    parser.add_argument("--runs", type=int, default=3, help="of each base, in turns, for qlora")
    parser.add_argument("--steps", type=int, default=5, help="in each run, for qlora")
    parser.add_argument("--recompute", action="store_true", help="for large")
    args = parser.parse_args()
    if args.job != "large" and not args.model:
        parser.error(f"{args.job} needs --model")
    jobs[args.job](args)


if __name__ == "__main__":
    main()
