"""The peer for fine-tuning: LoRA on chats by PEFT, each batch padded only to its longest row.

Takes one epoch over a JSONL file of single-turn `messages` rows, training on the replies. Prints one
JSON object, in which `seconds` is the epoch alone, without loading.
"""

import argparse
import json
import resource
import time
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--mode", choices=("fp32", "bf16"), required=True)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--accum", type=int, default=4)
    parser.add_argument("--lora-rank", type=int, default=16)
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    examples = []
    for line in args.data.read_text().splitlines():
        messages = json.loads(line)["messages"]
        ids = torch.tensor(tokenizer.apply_chat_template(messages, return_dict=False))
        prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True, return_dict=False)
        examples.append((ids, ids.masked_fill(torch.arange(len(ids)) < len(prompt), -100)))

    dtype = torch.bfloat16 if args.mode == "bf16" else torch.float32
    base = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype)
    model = get_peft_model(
        base, LoraConfig(r=args.lora_rank, lora_alpha=2 * args.lora_rank, target_modules="all-linear")
    )
    model.train()
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=2e-4, fused=True)

    began = time.perf_counter()
    for count, first in enumerate(range(0, len(examples), args.batch), 1):
        ids, labels = zip(*examples[first : first + args.batch], strict=True)
        with torch.autocast("cpu", torch.bfloat16, enabled=args.mode == "bf16"):
            loss = model(
                pad_sequence(ids, True), labels=pad_sequence(labels, True, -100), use_cache=False
            ).loss
        loss.backward()
        if count % args.accum == 0:
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            optimizer.zero_grad()
    result = {
        "mode": args.mode,
        "seconds": round(time.perf_counter() - began, 2),
        "tokens": sum(len(ids) for ids, _ in examples),
        "peak_rss_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
