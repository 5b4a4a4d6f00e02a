"""The peer for decoding: llama.cpp's llama-bench, on random fp16 weights in a Llama config's shape."""

import json
import os
import subprocess
from pathlib import Path

import gguf
import numpy as np


def write_model(config_path: Path, path: Path) -> None:
    config = json.loads(config_path.read_text())
    dim, hidden, vocab = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    kv_dim = dim // heads * kv_heads

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(2048)
    writer.add_embedding_length(dim)
    writer.add_feed_forward_length(hidden)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(vocab)
    writer.add_tokenizer_model("none")

    shapes: dict[str, tuple[int, ...]] = {"token_embd": (vocab, dim), "output_norm": (dim,)}
    if not config.get("tie_word_embeddings"):
        shapes["output"] = (vocab, dim)
    block = {
        "attn_norm": (dim,),
        "attn_q": (dim, dim),
        "attn_k": (kv_dim, dim),
        "attn_v": (kv_dim, dim),
        "attn_output": (dim, dim),
        "ffn_norm": (dim,),
        "ffn_gate": (hidden, dim),
        "ffn_up": (hidden, dim),
        "ffn_down": (dim, hidden),
    }
    for layer in range(config["num_hidden_layers"]):
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in block.items()}
    random = np.random.default_rng(1)
    for name, shape in shapes.items():
        if len(shape) == 1:
            writer.add_tensor(f"{name}.weight", np.ones(shape, np.float32))
        else:
            writer.add_tensor(f"{name}.weight", (0.02 * random.standard_normal(shape)).astype(np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def tokens_per_s(llama_bench: Path, model: Path, n_tokens: int) -> float:
    words = [llama_bench, "-m", model, "-p", 0, "-n", n_tokens, "-t", os.cpu_count(), "-r", 3, "-o", "json"]
    done = subprocess.run([str(word) for word in words], capture_output=True, text=True, check=True)
    return float(np.median(json.loads(done.stdout)[0]["samples_ts"]))
