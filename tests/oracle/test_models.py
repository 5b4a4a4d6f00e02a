"""Models, adapters and exports against transformers and PEFT."""

import json
import shutil
import subprocess

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

LOGIT_TOLERANCE = 1e-3
FP32 = ("--device", "cpu", "--precision", "fp32")
FP16 = ("--device", "cpu", "--precision", "fp16")
TOKENS = torch.randint(256, (21,), generator=torch.Generator().manual_seed(1)).tolist()
PROSE = (
    "The lighthouse keeper climbed the stairs every evening at dusk. He trimmed the wick, polished the "
    "lens and wrote the weather in a large green book. In forty years he had missed only one night, when "
    "his daughter was born on the mainland and the sea was too rough for him to row back.\n"
)
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 96,
}


def load(folder):
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


@torch.no_grad()
def peer_logits(model, tokens):
    return model(torch.tensor([tokens])).logits[0]


@pytest.fixture(scope="module")
def assert_logits(build):
    """Our logits from position `at_once` - 1 on, by prefill and then by decoding, are the peer's."""

    def check(peer, folder, adapter="", tokens=TOKENS, at_once=9):
        command = [build / "tests/oracle/dump_logits", "fp32", folder, adapter, at_once, *tokens]
        raw = subprocess.run([str(word) for word in command], stdout=subprocess.PIPE, check=True).stdout
        expected = peer_logits(peer, tokens)[at_once - 1 :]
        ours = torch.frombuffer(bytearray(raw), dtype=torch.float32).view_as(expected)
        difference = (ours - expected).abs().max().item()
        print(f"largest logit difference: {difference:.2g}")
        assert difference < LOGIT_TOLERANCE

    return check


@pytest.fixture
def prose(tmp_path):
    (tmp_path / "prose.txt").write_text(PROSE)
    return tmp_path / "prose.txt"


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.01}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}}),
        ("qwen2", {}),
        ("qwen3", {"hidden_size": 48, "num_attention_heads": 4, "head_dim": 32, "tie_word_embeddings": True}),
        ("qwen3", {"attention_bias": True}),
    ],
)
def test_each_family_gives_the_logits_and_loss_of_transformers(
    anegrad, random_model, assert_logits, tmp_path, prose, family, config
):
    peer = random_model(tmp_path / "model", family, **config)
    assert_logits(peer, tmp_path / "model")
    tokens = list(prose.read_bytes())
    expected = F.cross_entropy(peer_logits(peer, tokens[:-1]), torch.tensor(tokens[1:])).item()
    result = anegrad.json("eval", "--model", tmp_path / "model", "--data", prose, "--seq", 300, *FP32)
    assert result["loss"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sharded_half_precision_folders_load(random_model, assert_logits, tmp_path, dtype):
    random_model(tmp_path / "whole", "qwen2").to(dtype).save_pretrained(
        tmp_path / "half", max_shard_size="50KB"
    )
    assert len(list((tmp_path / "half").glob("*.safetensors"))) >= 3
    assert_logits(load(tmp_path / "half"), tmp_path / "half")


def test_both_rope_spellings_load_and_an_export_has_both(anegrad, random_model, assert_logits, tmp_path):
    tokens = (TOKENS * 10)[:203]
    peer = random_model(tmp_path / "new", rope_parameters=LLAMA3 | {"rope_theta": 250000.0})
    assert_logits(peer, tmp_path / "new", tokens=tokens, at_once=200)

    def respell(source, target, dropped, added):
        shutil.copytree(tmp_path / source, tmp_path / target)
        config = json.loads((tmp_path / source / "config.json").read_text())
        kept = {key: value for key, value in config.items() if key not in dropped}
        assert len(kept) == len(config) - len(dropped)
        (tmp_path / target / "config.json").write_text(json.dumps(kept | added))
        return tmp_path / target

    old = respell("new", "old", ["rope_parameters"], {"rope_theta": 250000, "rope_scaling": LLAMA3})
    assert_logits(peer, old, tokens=tokens, at_once=200)

    anegrad("export", "--model", old, "--out", tmp_path / "out")
    for name, unknown in {
        "both": [],
        "v4": ["rope_parameters"],
        "v5": ["rope_theta", "rope_scaling"],
    }.items():
        as_read = load(respell("out", name, unknown, {}))
        assert torch.equal(peer_logits(as_read, tokens), peer_logits(peer, tokens))


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_a_new_model_is_initialised_like_transformers_and_loads_there(anegrad, tmp_path, prose, family):
    config = {"model_type": family, "vocab_size": 256, "hidden_size": 48, "intermediate_size": 70}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 4, "head_dim": None, "initializer_range": 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    out = tmp_path / "out"
    anegrad(
        "train", "--config", tmp_path / "config.json", "--data", prose, "--seq", 8, "--steps", 0, "--out", out
    )
    peer = load(out)
    assert peer.config.eos_token_id is None
    for name, values in peer.named_parameters():
        if values.dim() == 2:
            assert abs(values.std().item() - 1) < 0.06 and abs(values.mean().item()) < 0.09, name
        else:
            assert torch.all(values == (0 if name.endswith(".bias") else 1)), name


@pytest.mark.parametrize(
    "lora",
    [
        {"target_modules": ["q_proj", "down_proj"]},
        {"target_modules": "all-linear", "use_rslora": True},
        {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": [1]},
    ],
)
def test_an_adapter_from_peft_loads_and_merges(anegrad, random_model, assert_logits, tmp_path, lora):
    base, adapter, merged = tmp_path / "base", tmp_path / "adapter", tmp_path / "merged"
    model = random_model(base, "qwen2", head_dim=10)
    peer = get_peft_model(model, LoraConfig(r=3, lora_alpha=12, init_lora_weights=False, **lora)).eval()
    peer.save_pretrained(adapter, save_embedding_layers=False)
    assert_logits(peer, base, adapter)

    result = anegrad.json("export", "--model", base, "--adapter", adapter, "--out", merged)
    assert result["max_logit_difference"] < LOGIT_TOLERANCE < result["max_logit"]
    assert_logits(load(merged), base, adapter)
    assert "also the input" in anegrad.fails("export", "--model", base, "--adapter", adapter, "--out", base)


def test_peft_loads_an_adapter_that_we_trained(anegrad, random_model, assert_logits, tmp_path, prose):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    before = peer_logits(random_model(base, head_dim=10), TOKENS)  # q_proj is square, down_proj is not
    lora = ("--lora-rank", 3, "--lora-alpha", 12, "--lora-targets", "q_proj,down_proj")
    recipe = ("--seq", 16, "--steps", 5, "--warmup", 0, "--lr", 0.02)
    anegrad("train", "--model", base, "--data", prose, "--out", adapter, *lora, *recipe)
    peer = PeftModel.from_pretrained(load(base), adapter).eval()
    assert (peer_logits(peer, TOKENS) - before).abs().max() > 0.1
    assert_logits(peer, base, adapter)


def test_an_export_that_rounds_the_update_away_says_so(anegrad, random_model, tmp_path):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    model = random_model(base)
    model.model.layers[0].mlp.up_proj.weight.data.uniform_(1, 1.1)
    model.bfloat16().save_pretrained(base)
    peer = get_peft_model(load(base), LoraConfig(r=1, lora_alpha=1, target_modules=["layers.0.mlp.up_proj"]))
    for name, values in peer.named_parameters():
        if "lora_" in name:
            values.data.fill_(0.001 if "lora_B" in name else 1)
    peer.save_pretrained(adapter, save_embedding_layers=False)

    def export(dtype):
        out = tmp_path / dtype
        done = anegrad(
            "export", "--model", base, "--adapter", adapter, "--out", out, "--dtype", dtype, "--json"
        )
        name = "model.layers.0.mlp.up_proj.weight"
        update = (
            load_file(out / "model.safetensors")[name].float() - load_file(base / "model.safetensors")[name]
        )
        return update, json.loads(done.stdout)["max_logit_difference"], done.stderr

    update, exact_difference, notices = export("fp32")
    assert (update - 0.001).abs().max() < 1e-6 and "erased" not in notices
    update, rounded_difference, notices = export("bf16")
    assert not update.any() and "erased" in notices
    assert rounded_difference > 10 * exact_difference


def test_a_stored_head_outweighs_the_flag_that_ties_it(anegrad, random_model, assert_logits, tmp_path):
    folder = tmp_path / "model"
    untied = random_model(folder, tie_word_embeddings=False)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    assert torch.equal(peer_logits(load(folder), TOKENS), peer_logits(untied, TOKENS))
    assert_logits(untied, folder)
    assert (
        "differs from the embedding" in anegrad("export", "--model", folder, "--out", tmp_path / "out").stderr
    )
    exported = load(tmp_path / "out")
    assert not exported.config.tie_word_embeddings
    assert torch.equal(peer_logits(exported, TOKENS), peer_logits(untied, TOKENS))


@pytest.mark.parametrize("flags", [(), ("--lora-rank", 2)])
def test_a_run_that_ignored_a_stored_head_resumes_tied(anegrad, random_model, tmp_path, prose, flags):
    """As a run of 0.1.0 did. Here the head is added to the folder after the run has begun."""
    folder, out = tmp_path / "model", tmp_path / "out"
    random_model(folder, tie_word_embeddings=True)
    train = ("train", "--model", folder, "--data", prose, "--seq", 16, "--steps", 4, "--save-every", 2)
    train += (*flags, *FP32, "--out", out)
    anegrad(*train)
    (result,) = out.glob("*.safetensors")
    unbroken = result.read_bytes()
    result.unlink()
    (out / "checkpoints/step-000000004.safetensors").unlink()
    weights = load_file(folder / "model.safetensors")
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"] + 1
    save_file(weights, folder / "model.safetensors")
    assert "it stays tied" in anegrad(*train, "--resume").stderr
    assert result.read_bytes() == unbroken


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("model.layers.1.mlp.up_proj.weight", "nan"),
        ("model.layers.0.self_attn.k_proj.weight", "nan"),
        ("model.norm.weight", "inf"),
        ("lm_head.weight", "nan"),
    ],
)
def test_a_weight_that_is_not_finite_is_named(anegrad, random_model, tmp_path, prose, name, value):
    model = random_model(tmp_path / "model")
    model.get_parameter(name).data.view(-1)[3] = float(value)
    model.save_pretrained(tmp_path / "model")
    train = ("train", "--data", prose, "--seq", 16, "--steps", 2, "--out", tmp_path / "out")
    for precision in (FP32, FP16):
        for command in (
            ("eval", "--data", prose),
            ("generate", "--prompt", "ab"),
            train,
            (*train, "--lora-rank", 2),
        ):
            assert f'"{name}"' in anegrad.fails(*command, "--model", tmp_path / "model", *precision, "--json")


@pytest.fixture(scope="module")
def real(smollm2):
    return load(smollm2), AutoTokenizer.from_pretrained(smollm2)


def test_the_real_model_gives_the_logits_of_transformers(real, smollm2, assert_logits):
    peer, tokenizer = real
    assert_logits(peer, smollm2, tokens=tokenizer(PROSE).input_ids[:40], at_once=32)


def test_the_real_model_keeps_its_loss_in_fp16(anegrad, real, smollm2, prose):
    peer, tokenizer = real
    tokens = tokenizer(PROSE).input_ids
    assert len(tokens) <= 65
    expected = F.cross_entropy(peer_logits(peer, tokens[:-1]), torch.tensor(tokens[1:])).item()
    loss = anegrad.json("eval", "--model", smollm2, "--data", prose, "--seq", 64, *FP16)["loss"]
    print(f"fp16 {loss:.5f}, transformers {expected:.5f}")
    assert loss == pytest.approx(expected, rel=0.01)


def plant_in_the_residual_stream(model):
    """A few channels of 1e5 from the first block on, which the later norms' gains turn back down."""
    model.model.layers[0].mlp.down_proj.weight.data[7] *= 1e5
    for norm in (model.model.layers[1].input_layernorm, model.model.layers[1].post_attention_layernorm):
        norm.weight.data[7] *= 0.1


def plant_in_the_embedding(model):
    model.model.embed_tokens.weight.data[ord("e"), 3] = 1e5


def plant_inside_the_feed_forward_node(model):
    """One hidden unit reaches 1e5, and a small column of the down projection brings it back."""
    mlp = model.model.layers[1].mlp
    mlp.gate_proj.weight.data[5] *= 200
    mlp.up_proj.weight.data[5] *= 200
    mlp.down_proj.weight.data[:, 5] /= 200


@pytest.mark.parametrize(
    "plant", [plant_in_the_residual_stream, plant_in_the_embedding, plant_inside_the_feed_forward_node]
)
def test_planted_outliers_survive_fp16(anegrad, random_model, tmp_path, prose, plant):
    peer = random_model(tmp_path / "model", "qwen3")
    plant(peer)
    peer.save_pretrained(tmp_path / "model")
    peaks = []
    for module in peer.model.modules():
        if isinstance(module, torch.nn.Linear | torch.nn.Embedding):
            module.register_forward_hook(lambda _, x, y: peaks.extend([x[0].abs().max(), y.abs().max()]))
    tokens = list(prose.read_bytes())
    expected = F.cross_entropy(peer_logits(peer, tokens[:-1]), torch.tensor(tokens[1:])).item()
    assert max(peaks) >= 1e5
    loss = anegrad.json("eval", "--model", tmp_path / "model", "--data", prose, "--seq", 300, *FP16)["loss"]
    print(f"fp16 {loss:.5f}, transformers {expected:.5f}")
    assert loss == pytest.approx(expected, rel=0.01)


def test_lora_on_the_real_model_learns_and_travels(anegrad, real, smollm2, assert_logits, tmp_path):
    data, adapter, merged = tmp_path / "log.txt", tmp_path / "adapter", tmp_path / "merged"
    winds = ["north", "south", "east", "west"]
    lines = [f"Night {day}: lamp lit, wind {winds[day * day % 7 % 4]}, gulls quiet.\n" for day in range(40)]
    data.write_text("".join(lines))

    def train(steps, out):
        recipe = ("--seq", 32, "--warmup", 0, "--lr", 1e-3, "--lora-rank", 4, "--val-fraction", 0.05)
        return anegrad.json(
            "train", "--model", smollm2, "--data", data, "--out", out, "--steps", steps, *recipe
        )

    before, after = train(0, tmp_path / "untrained")["val_loss"], train(8, adapter)["val_loss"]
    print(f"held-out loss {before:.3f} before, {after:.3f} after")
    assert after < 0.8 * before

    result = anegrad.json("export", "--model", smollm2, "--adapter", adapter, "--out", merged)
    assert result["max_logit_difference"] < LOGIT_TOLERANCE
    tokenizer, chat = AutoTokenizer.from_pretrained(merged), [{"role": "user", "content": "Night 3?"}]
    assert tokenizer.apply_chat_template(chat) == real[1].apply_chat_template(chat)
    tokens = tokenizer(lines[0]).input_ids
    assert_logits(PeftModel.from_pretrained(load(smollm2), adapter).eval(), smollm2, adapter, tokens)
    assert_logits(load(merged), smollm2, adapter, tokens)
    shutil.rmtree(merged)
