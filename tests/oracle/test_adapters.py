"""The kinds of adapter that people have, against PEFT: loading, training, saving and merging."""

import json
import subprocess

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

FP32 = ("--device", "cpu", "--precision", "fp32")
TOKENS = torch.randint(256, (13,), generator=torch.Generator().manual_seed(1)).tolist()
KINDS = {
    "by layer": {
        "target_modules": ["q_proj", "down_proj"],
        "rank_pattern": {"down_proj": 5, r"layers\.1\..*q_proj": 2},
        "alpha_pattern": {"^model.layers.0.mlp.down_proj": 1.5, "q_proj": 7},
        "use_rslora": True,
    },
    "embedding and head": {"target_modules": ["embed_tokens", "v_proj", "lm_head"]},
    "embedding": {"target_modules": ["embed_tokens"]},
    "saved head": {"target_modules": ["v_proj"], "modules_to_save": ["lm_head", "norm"]},
    "saved embedding": {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens", "1.mlp"]},
    "saved and tied": {
        "target_modules": ["v_proj"],
        "modules_to_save": ["embed_tokens"],
        "ensure_weight_tying": True,
    },
}


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@torch.no_grad()
def logits_of(model):
    return model.eval()(torch.tensor([TOKENS])).logits[0]


def our_logits(build, folder, adapter=""):
    command = [build / "tests/oracle/dump_logits", "fp32", folder, adapter, 1, *TOKENS]
    raw = subprocess.run([str(word) for word in command], stdout=subprocess.PIPE, check=True).stdout
    return torch.frombuffer(bytearray(raw), dtype=torch.float32).view(len(TOKENS), -1)


def assert_close(ours, expected):
    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-3)


def random_adapter(base, folder, **settings):
    """Saves an adapter none of whose values are the initial ones."""
    model = get_peft_model(base, LoraConfig(**({"r": 3, "lora_alpha": 12} | settings)))
    with torch.no_grad():
        for values in model.parameters():
            if values.requires_grad:
                values.add_(0.05 * torch.randn_like(values))
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_loads_merges_and_is_saved_again(anegrad, build, tmp_path, random_model, kind, is_tied):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    expected = logits_of(
        random_adapter(random_model(base, tie_word_embeddings=is_tied), adapter, **KINDS[kind])
    )
    assert (expected - logits_of(load(base))).abs().max() > 0.05
    assert_close(our_logits(build, base, adapter), expected)

    flags = ["export", "--model", base, "--adapter", adapter]
    assert anegrad.json(*flags, "--out", tmp_path / "merged")["max_logit_difference"] < 1e-3
    assert_close(logits_of(load(tmp_path / "merged")), expected)
    assert (
        anegrad.json(*flags, "--out", tmp_path / "again", "--format", "peft")["max_logit_difference"] < 1e-5
    )
    assert_close(logits_of(PeftModel.from_pretrained(load(base), tmp_path / "again")), expected)


def test_an_embedding_that_is_stored_with_the_adapter_replaces_the_bases(
    anegrad, build, tmp_path, random_model
):
    model = random_model(tmp_path / "base", tie_word_embeddings=True)
    model.get_input_embeddings().weight.data[TOKENS[0]] += 1
    expected = logits_of(random_adapter(model, tmp_path / "adapter", **KINDS["embedding"]))
    assert_close(our_logits(build, tmp_path / "base", tmp_path / "adapter"), expected)
    anegrad(
        "export",
        "--model",
        tmp_path / "base",
        "--adapter",
        tmp_path / "adapter",
        "--format",
        "peft",
        "--out",
        tmp_path / "again",
    )
    assert_close(logits_of(PeftModel.from_pretrained(load(tmp_path / "base"), tmp_path / "again")), expected)


@pytest.mark.parametrize(
    ("kind", "precision", "vocab_size"),
    [
        ("by layer", "fp32", 261),
        ("saved head", "fp32", 261),
        ("saved embedding", "fp32", 261),
        ("embedding and head", "fp32", 261),
        ("embedding and head", "fp16", 16500),  # taller than the Neural Engine takes in one piece
    ],
)
def test_gradients_are_pefts(build, tmp_path, random_model, kind, precision, vocab_size):
    base = random_model(tmp_path / "base", tie_word_embeddings=True, vocab_size=vocab_size)
    model = random_adapter(base, tmp_path / "adapter", **KINDS[kind])
    ids = torch.tensor([TOKENS])
    model(ids, labels=ids).loss.backward()
    (tmp_path / "windows").write_bytes(torch.cat([ids[0, :-1], ids[0, 1:]]).int().numpy().tobytes())
    settings = [f"adapter={tmp_path / 'adapter'}", f"precision={precision}"]
    command = [
        build / "tests/oracle/dump_training",
        tmp_path / "base",
        tmp_path,
        1,
        1,
        len(TOKENS) - 1,
        *settings,
    ]
    subprocess.run([str(word) for word in command], check=True, stdout=subprocess.DEVNULL)

    trained = {name: values.grad for name, values in model.named_parameters() if values.requires_grad}
    assert len(list(tmp_path.glob("*.gradient"))) == len(trained)
    for name, expected in trained.items():
        ours = name.removeprefix("base_model.model.").replace(".default", "")
        if ".modules_to_save" in ours:
            ours = ours.replace(".modules_to_save", "") + ".modules_to_save"
        wanted = (expected.T if ours.endswith("embedding_A") else expected).flatten()
        actual = torch.frombuffer(
            bytearray((tmp_path / f"{ours}.gradient").read_bytes()), dtype=torch.float32
        )
        assert (actual - wanted).norm() / wanted.norm() < (1e-4 if precision == "fp32" else 0.02), name


def test_a_new_adapter_on_the_embedding_and_head_trains_and_loads_in_peft(
    anegrad, build, tmp_path, random_model
):
    base = random_model(tmp_path / "base", tie_word_embeddings=True)
    (tmp_path / "text").write_text("some text to train on\n" * 40)
    flags = [
        "--model",
        tmp_path / "base",
        "--data",
        tmp_path / "text",
        "--seq",
        16,
        "--steps",
        4,
        "--warmup",
        0,
    ]
    targets = ["--lora-rank", 2, "--lora-targets", "all-linear,embed_tokens,lm_head"]
    anegrad("train", *flags, *targets, "--lr", 0.01, "--out", tmp_path / "run", *FP32)
    assert len(json.loads((tmp_path / "run/adapter_config.json").read_text())["target_modules"]) == 9
    tuned = PeftModel.from_pretrained(base, tmp_path / "run")
    assert all(values.abs().max() > 0 for name, values in tuned.named_parameters() if "lora_" in name)
    assert_close(our_logits(build, tmp_path / "base", tmp_path / "run"), logits_of(tuned))


def test_an_adapter_on_its_own_merge_is_named(anegrad, tmp_path, random_model):
    random_model(tmp_path / "base")
    for name in ("first", "second"):
        random_adapter(load(tmp_path / "base"), tmp_path / name, target_modules=["q_proj"])
    anegrad(
        "export", "--model", tmp_path / "base", "--adapter", tmp_path / "first", "--out", tmp_path / "once"
    )
    second = anegrad(
        "export", "--model", tmp_path / "once", "--adapter", tmp_path / "second", "--out", tmp_path / "both"
    )
    assert second.stderr == ""
    for merged, adapter in [("once", "first"), ("both", "first"), ("both", "second")]:
        done = anegrad(
            "generate", "--model", tmp_path / merged, "--adapter", tmp_path / adapter, "--max-tokens", 1
        )
        assert f"{adapter} is already merged into {tmp_path / merged}" in done.stderr
