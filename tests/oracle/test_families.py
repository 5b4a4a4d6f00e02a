"""Each model family against transformers, on a random model with awkward sizes."""

import json

import pytest
import torch
import torch.nn.functional as F
from peft import PeftModel
from test_ane import standin  # noqa: F401
from test_gradients import Reference, compare  # noqa: F401
from test_models import FP16, FP32, PROSE, TOKENS, assert_logits, load, peer_logits  # noqa: F401

NO_PAD = {"pad_token_id": None}
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0, 1.1, 1.3],
    "long_factor": [1.5, 4.0, 9.0],
    "partial_rotary_factor": 0.6,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "rope_theta": 300.0}

UNEVEN = [(18, 3), (20, 40), (17, 9), (40, 1), (5, 12)]  # bytes of prompt and completion

# Every window is shorter than the sequences that are used here.
FAMILIES = {
    "gemma3_text": {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        "sliding_window": 7,
        "query_pre_attn_scalar": 23,
        "final_logit_softcapping": 9.0,
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 9000.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 70.0},
        },
    },
    "gpt2": {"n_inner": 77, "scale_attn_by_inverse_layer_idx": True, "head_dim": None},
    "granite": {
        "embedding_multiplier": 5.0,
        "residual_multiplier": 0.3,
        "attention_multiplier": 0.11,
        "logits_scaling": 3.0,
        "attention_bias": True,
        "tie_word_embeddings": True,
    },
    "mistral": {"sliding_window": 5},
    "olmo2": {},
    "phi3": {
        "head_dim": 10,
        "sliding_window": 11,
        "original_max_position_embeddings": 30,
        "rope_parameters": LONGROPE,
    },
    "qwen3": {
        "use_sliding_window": True,
        "sliding_window": 6,
        "max_window_layers": 1,
    },
    "smollm3": {"no_rope_layers": [1, 0], "use_sliding_window": True, "sliding_window": 9},
}


def give_gemma_the_same_gains(model):
    """Its gain is 1 + w, and the other families' random gains are from 0.3 to 2."""
    for values in model.parameters():
        if values.dim() == 1:
            values.data -= 1
    return model


class Family:
    def __init__(self, name, folder, peer):
        self.name, self.folder, self.peer = name, folder, peer
        self.prose = folder.parent / "prose.txt"
        self.prose.write_text(PROSE)
        tokens = list(PROSE.encode())
        self.loss = F.cross_entropy(peer_logits(peer, tokens[:-1]), torch.tensor(tokens[1:])).item()

    def train(self, anegrad, out, *flags, **options):
        recipe = (
            "--seq",
            24,
            "--steps",
            3,
            "--warmup",
            0,
            "--lr",
            0.01,
            "--threads",
            1,
            "--sample-tokens",
            0,
        )
        return anegrad.json(
            "train", "--model", self.folder, "--data", self.prose, "--out", out, *recipe, *flags, **options
        )


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, random_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param) / "model"
    config = json.loads(json.dumps(FAMILIES[request.param]))  # transformers changes what it is given
    if request.param == "gpt2":
        config["num_key_value_heads"] = None
    peer = random_model(folder, request.param, **NO_PAD, **config)
    if request.param == "gemma3_text":
        give_gemma_the_same_gains(peer).save_pretrained(folder)
    return Family(request.param, folder, peer)


def test_logits_match_in_prefill_and_decoding(family, assert_logits):  # noqa: F811
    assert_logits(family.peer, family.folder)
    # Long enough for a sliding window's cache to wrap round.
    assert_logits(family.peer, family.folder, tokens=list(PROSE.encode()), at_once=140)


def test_packed_examples_score_as_they_do_alone(anegrad, family, tmp_path):
    """They share a prefix, and lie on both sides of LongRoPE's switch."""
    rows = [{"prompt": PROSE[:n], "completion": PROSE[100 + n : 100 + n + m]} for n, m in UNEVEN]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    losses = []
    for row in rows:
        tokens = list((row["prompt"] + row["completion"]).encode())
        each = F.cross_entropy(
            peer_logits(family.peer, tokens[:-1]), torch.tensor(tokens[1:]), reduction="none"
        )
        losses += each[len(row["prompt"]) - 1 :].tolist()
    flags = ("eval", "--model", family.folder, "--data", tmp_path / "rows.jsonl", "--seq", 200)
    assert anegrad.json(*flags, *FP32)["loss"] == pytest.approx(sum(losses) / len(losses), abs=1e-4)
    assert anegrad.json(*flags, *FP16)["loss"] == pytest.approx(sum(losses) / len(losses), rel=0.01)


def test_greedy_decoding_matches(anegrad, family):
    """The text grows past 30 tokens, where LongRoPE changes its frequencies."""
    prompt = "The lighthouse "
    tokens = list(prompt.encode())
    for _ in range(25):
        tokens.append(peer_logits(family.peer, tokens)[-1, :256].argmax().item())
    flags = ("--prompt", prompt, "--max-tokens", 25, "--temperature", 0, *FP32)
    assert anegrad.json("generate", "--model", family.folder, *flags)["ids"] == tokens[len(prompt) :]


def test_the_loss_matches_in_fp32_and_fp16(anegrad, family):
    flags = ("eval", "--model", family.folder, "--data", family.prose, "--seq", 300)
    assert anegrad.json(*flags, *FP32)["loss"] == pytest.approx(family.loss, abs=1e-4)
    loss = anegrad.json(*flags, *FP16)["loss"]
    print(f"{family.name}: fp16 is {abs(loss / family.loss - 1):.2%} off")
    assert loss == pytest.approx(family.loss, rel=0.01)


def test_every_gradient_matches(compare, family):  # noqa: F811
    # All sequences are on one side of LongRoPE's switch, since anegrad does not count a row's padding.
    reference = Reference(family.folder, family.peer, steps=1, seq=29)
    for name, module in family.peer.named_modules():
        if type(module).__name__ == "Conv1D":  # anegrad holds these as [out,in]
            for tensors in (reference.start, reference.gradients):
                tensors[f"{name}.weight"] = tensors[f"{name}.weight"].T.contiguous()
    compare(reference, "precision=fp32", change_bound=None)
    compare(reference, "expand=1 dw=cblas norm=host recompute=1 batch=2", 1e-3, change_bound=None)
    compare(reference, "precision=fp16", gradient_bound=1e-2, change_bound=None)


def test_its_programs_keep_the_rules_and_run_on_the_stand_in(anegrad, standin, family, tmp_path):  # noqa: F811
    anegrad("mil", "dump", "--model", family.folder, "--seq", 40, "--out", tmp_path / "mil")
    programs = sorted((tmp_path / "mil").iterdir())
    assert len(programs) >= 6
    assert ": error:" not in anegrad("mil", "check", *programs).stdout
    on_ane = family.train(standin, tmp_path / "ane", "--device", "ane", "--lr", 1e-3)
    on_cpu = family.train(anegrad, tmp_path / "cpu", *FP32, "--lr", 1e-3)
    assert on_ane["device"].startswith("ane")
    assert on_ane["loss"] == pytest.approx(on_cpu["loss"], rel=0.01)


def test_a_trained_model_loads_in_transformers(anegrad, family, assert_logits, tmp_path):  # noqa: F811
    family.train(anegrad, tmp_path / "out", *FP32)
    trained = load(tmp_path / "out")
    assert trained.config.model_type == family.name
    assert (peer_logits(trained, TOKENS) - peer_logits(family.peer, TOKENS)).abs().max() > 0.05
    assert_logits(trained, tmp_path / "out")

    # The saved config means what the original did, also as transformers 4 spells it.
    config = json.loads((tmp_path / "out" / "config.json").read_text())
    for spelling in (config, {key: value for key, value in config.items() if key != "rope_parameters"}):
        (tmp_path / "out" / "config.json").write_text(json.dumps(spelling))
        restored = load(tmp_path / "out")
        assert_logits(restored, tmp_path / "out")
        restored.load_state_dict(family.peer.state_dict())
        assert torch.equal(peer_logits(restored, TOKENS * 2), peer_logits(family.peer, TOKENS * 2))


def test_a_trained_adapter_loads_in_peft_and_merges(anegrad, family, assert_logits, tmp_path):  # noqa: F811
    adapter, merged = tmp_path / "adapter", tmp_path / "merged"
    family.train(anegrad, adapter, "--lora-rank", 3, *FP32)
    peer = PeftModel.from_pretrained(load(family.folder), adapter).eval()
    assert (peer_logits(peer, TOKENS) - peer_logits(family.peer, TOKENS)).abs().max() > 0.05
    assert_logits(peer, family.folder, adapter)
    anegrad("export", "--model", family.folder, "--adapter", adapter, "--out", merged)
    assert_logits(load(merged), family.folder, adapter)


def test_a_new_model_starts_as_in_transformers(anegrad, family, tmp_path):
    config = family.folder / "config.json"
    anegrad("train", "--config", config, "--data", family.prose, "--seq", 8, "--steps", 0, "--out", tmp_path)
    ours = load(tmp_path)
    theirs = dict(type(ours)(ours.config).named_parameters())
    for name, values in ours.named_parameters():
        if values.dim() == 1:
            assert torch.equal(values, theirs[name]), name
        else:
            assert values.std().item() == pytest.approx(theirs[name].std().item(), rel=0.15), name


@pytest.mark.parametrize(
    "rope",
    [
        YARN,
        YARN | {"beta_fast": 8.0, "beta_slow": 2.0, "truncate": False},
        YARN | {"mscale": 0.7, "mscale_all_dim": 1.3},
        YARN | {"attention_factor": 1.4},
    ],
)
def test_the_settings_of_yarn_are_heeded(random_model, assert_logits, tmp_path, rope):  # noqa: F811
    peer = random_model(tmp_path, "llama", rope_parameters=dict(rope))
    assert_logits(peer, tmp_path, tokens=TOKENS * 4, at_once=80)


def test_gemma_survives_fp16_with_a_huge_stream_and_huge_blocks(anegrad, compare, random_model, tmp_path):  # noqa: F811
    """A norm after a block hides a large output, and its gain can make the stream larger still."""
    folder = tmp_path / "model"
    peer = random_model(folder, "gemma3_text", **NO_PAD, sliding_window=7)
    layer = give_gemma_the_same_gains(peer).model.layers[0]
    layer.mlp.gate_proj.weight.data[5] *= 150
    layer.mlp.down_proj.weight.data *= 2000
    for name, values in peer.named_parameters():
        if "post_" in name:
            values.data = (values.data + 1) * 2e4
    peer.save_pretrained(folder)
    peaks = {}
    for name, module in {"block": layer.mlp, "stream": layer, "gate": layer.mlp.gate_proj}.items():
        module.register_forward_hook(lambda _, x, y, name=name: peaks.update({name: y.abs().max().item()}))
    model = Family("gemma3_text", folder, peer)
    assert peaks["block"] > 65504 and peaks["stream"] > 65504 and peaks["gate"] > 256
    loss = anegrad.json("eval", "--model", folder, "--data", model.prose, "--seq", 300, *FP16)["loss"]
    assert loss == pytest.approx(model.loss, rel=0.01)
    compare(Reference(folder, peer, steps=1), "precision=fp16", gradient_bound=5e-2, change_bound=None)


def test_learnt_positions_are_a_hard_limit(anegrad, random_model, tmp_path):
    folder = tmp_path / "model"
    random_model(folder, "gpt2", max_position_embeddings=20)
    (tmp_path / "prose.txt").write_text(PROSE)
    flags = ("--model", folder, "--data", tmp_path / "prose.txt")
    for precision in (FP32, FP16):
        assert anegrad.json("eval", *flags, "--seq", 20, *precision)["loss"] > 0
    assert "20 positions" in anegrad.fails("eval", *flags, "--seq", 21)
    assert "20 positions" in anegrad.fails("train", *flags, "--seq", 21, "--out", tmp_path / "out")
    assert len(anegrad.json("generate", "--model", folder, "--prompt", "The light")["ids"]) == 12


def test_the_published_gpt2_matches_and_fine_tunes(anegrad, hub_model, assert_logits, tmp_path):  # noqa: F811
    from transformers import AutoModelForCausalLM, AutoTokenizer

    gpt2 = hub_model("openai-community/gpt2")
    peer, tokenizer = AutoModelForCausalLM.from_pretrained(gpt2).eval(), AutoTokenizer.from_pretrained(gpt2)
    tokens = tokenizer(PROSE).input_ids
    assert_logits(peer, gpt2, tokens=tokens[:40], at_once=32)
    (tmp_path / "prose.txt").write_text(PROSE)
    expected = F.cross_entropy(peer_logits(peer, tokens[:-1]), torch.tensor(tokens[1:])).item()
    loss = anegrad.json("eval", "--model", gpt2, "--data", tmp_path / "prose.txt", "--seq", 64, *FP16)["loss"]
    print(f"fp16 {loss:.5f}, transformers {expected:.5f}")
    assert loss == pytest.approx(expected, rel=0.01)

    winds = ["north", "south", "east", "west"]
    lines = [f"Night {day}: lamp lit, wind {winds[day * day % 7 % 4]}, gulls quiet.\n" for day in range(40)]
    (tmp_path / "log.txt").write_text("".join(lines))
    recipe = ("--seq", 32, "--warmup", 0, "--lr", 2e-3, "--lora-rank", 4, "--val-fraction", 0.05)
    flags = ("train", "--model", gpt2, "--data", tmp_path / "log.txt", "--sample-tokens", 0, *recipe)
    before = anegrad.json(*flags, "--steps", 0, "--out", tmp_path / "untrained")["val_loss"]
    after = anegrad.json(*flags, "--steps", 8, "--out", tmp_path / "adapter")["val_loss"]
    print(f"held-out loss {before:.3f} before, {after:.3f} after")
    assert after < 0.8 * before
    assert_logits(
        PeftModel.from_pretrained(peer, tmp_path / "adapter").eval(), gpt2, tmp_path / "adapter", tokens[:12]
    )
