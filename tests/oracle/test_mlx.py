"""Adapters to and from mlx-lm itself, and the quantized folders that it writes."""

import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from surroundings import TOOLS
from test_adapters import KINDS, TOKENS, assert_close, load, logits_of, our_logits, random_adapter

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

WHOLE_HEADS = {"head_dim": 10, "pad_token_id": None}
ALL_LINEAR = {"target_modules": "all-linear"}
EVERY_LAYER = {"num_layers": -1, "lora_parameters": {"rank": 2, "scale": 20.0, "dropout": 0.0}}
EMBEDDING = {"rank": 3, "scale": 2.5, "dropout": 0.1, "keys": ["model.embed_tokens", "self_attn.v_proj"]}

# The family, its config, the settings of an adapter from PEFT, and those of one from mlx-lm.
CASES = {
    "llama": ("llama", {}, KINDS["by layer"], EVERY_LAYER | {"num_layers": 1}),
    "untied embedding": (
        "llama",
        {},
        KINDS["embedding and head"],
        {"num_layers": 2, "lora_parameters": EMBEDDING},
    ),
    "tied embedding": (
        "qwen3",
        {"tie_word_embeddings": True},
        ALL_LINEAR,
        {"num_layers": 2, "lora_parameters": EMBEDDING},
    ),
    "phi3": ("phi3", WHOLE_HEADS, ALL_LINEAR, EVERY_LAYER),
    # mlx-lm rounds the root of the hidden size to bf16.
    "gemma3_text": (
        "gemma3_text",
        {"hidden_size": 36, "sliding_window": 5, "sliding_window_pattern": 2},
        ALL_LINEAR,
        EVERY_LAYER,
    ),
    "gpt2": ("gpt2", {"n_ctx": 512, "intermediate_size": 240}, ALL_LINEAR, EVERY_LAYER),
}

WIDE = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 64, "num_attention_heads": 4}
MIXED = {"q_proj": 2, "k_proj": 3, "v_proj": 5, "down_proj": 6, "lm_head": 8, "o_proj": 0, "": 4}

# The family, its config, the group size, the bits by name, and the type of the scales.
QUANTIZED = {
    "4 bits": ("llama", {}, 64, {"": 4}, "bfloat16"),
    "8 bits, tied": ("qwen3", {"tie_word_embeddings": True}, 128, {"": 8}, "float16"),
    "by layer": ("qwen2", {}, 64, MIXED, "float16"),
    "gemma3_text, 4 bits": ("gemma3_text", {"sliding_window_pattern": 2}, 32, {"": 4}, "bfloat16"),
    "gpt2, 4 bits": ("gpt2", {"n_ctx": 512, "intermediate_size": 1024}, 64, {"c_fc": 0, "": 4}, "float16"),
}


def as_published(folder):
    """GPT-2's published tensors lack their prefix, and mlx-lm relies on that."""
    from safetensors.torch import load_file, save_file

    tensors = load_file(folder / "model.safetensors")
    renamed = {name.removeprefix("transformer."): values.clone() for name, values in tensors.items()}
    save_file(renamed, folder / "model.safetensors", {"format": "pt"})


@pytest.fixture(scope="module")
def folders(anegrad, tmp_path_factory, random_model):
    """Runs mlx-lm once for all cases, since it is slow to start."""
    if not (TOOLS / "mlx").is_dir() and not find_spec("mlx_lm"):
        pytest.skip("mlx-lm is not installed: see tests/run.sh tools")
    made, jobs = {}, []
    for name, (family, config, ours, theirs) in CASES.items():
        folder = made[name] = tmp_path_factory.mktemp("mlx")
        random_adapter(random_model(folder / "drawn", family, **config), folder / "peft", **ours)
        anegrad("export", "--model", folder / "drawn", "--out", folder / "base")
        as_published(folder / "base")
        flags = ["--model", folder / "base", "--adapter", folder / "peft", "--out", folder / "ours"]
        assert anegrad.json("export", *flags, "--format", "mlx-adapter")["max_logit_difference"] < 1e-4
        for side, more in [("ours", {}), ("theirs", {"settings": theirs | {"fine_tune_type": "lora"}})]:
            paths = {"model": folder / "base", "adapter": folder / side, "logits": folder / f"{side}.npy"}
            jobs.append({key: str(path) for key, path in paths.items()} | {"tokens": TOKENS} | more)
    for name, (family, config, group_size, bits, dtype) in QUANTIZED.items():
        folder = made[name] = tmp_path_factory.mktemp("mlx")
        random_model(folder / "drawn", family, **WIDE | config)
        anegrad("export", "--model", folder / "drawn", "--out", folder / "base")
        as_published(folder / "base")
        paths = {"model": folder / "base", "quantized": folder / "quantized", "logits": folder / "theirs.npy"}
        more = {"tokens": TOKENS, "group_size": group_size, "bits": bits, "dtype": dtype}
        jobs.append({key: str(path) for key, path in paths.items()} | more)
    # PyTorch is hidden from it, since the two may need different C++ libraries.
    start = "import runpy, sys; sys.modules['torch'] = None; runpy.run_path(sys.argv[1], run_name='__main__')"
    command = [sys.executable, "-c", start, str(Path(__file__).with_name("mlx_peer.py"))]
    subprocess.run(
        command,
        input=json.dumps(jobs),
        text=True,
        check=True,
        env=os.environ | {"PYTHONPATH": str(TOOLS / "mlx")},
    )
    return made


@pytest.mark.parametrize("name", CASES)
def test_each_loads_the_others_adapter_and_gives_its_logits(build, folders, name):
    folder = folders[name]
    for ours, theirs in [("peft", "ours.npy"), ("theirs", "theirs.npy")]:
        expected = torch.from_numpy(np.load(folder / theirs))
        assert (expected - our_logits(build, folder / "base")).abs().max() > 0.05
        assert_close(our_logits(build, folder / "base", folder / ours), expected)


@pytest.mark.parametrize("name", QUANTIZED)
def test_a_quantized_folder_has_the_weights_that_mlx_dequantizes(anegrad, build, folders, name):
    folder, expected = folders[name], torch.from_numpy(np.load(folders[name] / "theirs.npy"))
    assert (expected - our_logits(build, folder / "base")).abs().max() > 0.01
    assert (
        anegrad("export", "--model", folder / "quantized", "--out", folder / "back").stderr.count("differs")
        == 0
    )
    assert_close(logits_of(load(folder / "back")), expected)

    # Decoding rounds the activations to 8 bits.
    assert (our_logits(build, folder / "quantized") - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"quantization": {"bits": 4, "group_size": 32, "mode": "mxfp4"}}, '"mxfp4" is not supported'),
        ({"quantization": {"bits": 4, "group_size": 64, "lm_head": {"mode": "nvfp4"}}}, '"nvfp4"'),
        ({"quantization_config": {"bits": 4, "group_size": 128, "quant_method": "gptq"}}, "gptq is not"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "original folder with --quantize"),
        ({"quantization": {"bits": 4, "group_size": 64}, "vocab_size": 260}, "[260,256] integers"),
    ],
)
def test_other_quantized_folders_are_refused(anegrad, folders, tmp_path, changes, cause):
    shutil.copytree(folders["4 bits"] / "quantized", tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text()) | {"quantization": None} | changes
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert cause in anegrad.fails("generate", "--model", tmp_path, "--prompt", "a")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b"[261,32]", b"[261,64]", "its shape needs"),
        (b"[261,4]", b"[4,261]", "a real scale and bias for each group"),
        (b"lm_head.scales", b"lm_head.zzzzzz", "missing"),
    ],
)
def test_a_damaged_quantized_folder_is_refused(anegrad, folders, tmp_path, old, new, cause):
    shutil.copytree(folders["4 bits"] / "quantized", tmp_path, dirs_exist_ok=True)
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes().replace(old, new, 1))
    assert cause in anegrad.fails("generate", "--model", tmp_path, "--prompt", "a")


def test_what_the_other_side_cannot_hold_is_refused(anegrad, tmp_path, random_model):
    flags = ["export", "--model", tmp_path / "base", "--format", "mlx-adapter", "--out", tmp_path / "out"]
    for kind in ("embedding", "saved head"):
        random_adapter(
            random_model(tmp_path / "base", tie_word_embeddings=kind == "embedding"),
            tmp_path / kind,
            **KINDS[kind],
        )
        assert "export the merged model" in anegrad.fails(*flags, "--adapter", tmp_path / kind)
    assert "has none" in anegrad.fails(*flags, status=2)
    (tmp_path / "embedding/adapter_config.json").write_text(
        json.dumps(EVERY_LAYER | {"fine_tune_type": "dora"})
    )
    assert '"dora" is not supported' in anegrad.fails(*flags, "--adapter", tmp_path / "embedding")
    assert not (tmp_path / "out").exists()
