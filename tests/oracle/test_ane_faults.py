"""LoRA on the stand-in with each chip's reported faults, against fp32. None of this runs on a Mac."""

import json
import os
import random

import pytest
from conftest import Command

SEQ = 64
RARE = 260  # the one token that sets the lone activation off


@pytest.fixture(scope="module")
def compare(build):
    path = build / "tests" / "standin" / "compare_step"
    if not path.is_file():
        pytest.skip("this build has no stand-in")

    def run(model, tokens, settings):
        done = Command(path)(model, SEQ, *tokens, env=os.environ | {"ANEGRAD_STANDIN": settings})
        result = json.loads(done.stdout)
        print(settings, result)
        assert result["loss"] == pytest.approx(result["exact_loss"], rel=0.01)
        assert result["gradient_error"] < 0.05
        return result, done.stderr

    return run


@pytest.fixture(scope="module")
def spiky(tmp_path_factory, random_model):
    """A model in which one output of the first FFN is 60,000, for the rare token alone."""
    import torch

    folder = tmp_path_factory.mktemp("spiky")
    model = random_model(folder, tie_word_embeddings=False)
    layer, outputs = model.model.layers[0], []
    layer.mlp.register_forward_hook(lambda _module, _inputs, output: outputs.append(output))
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] = 0
        model.model.embed_tokens.weight[RARE, 0] = 10
        layer.self_attn.o_proj.weight[0] = 0
        for projection in (layer.mlp.gate_proj, layer.mlp.up_proj):
            projection.weight[0] = 0
            projection.weight[0, 0] = 7 / layer.post_attention_layernorm.weight[0]
        layer.mlp.down_proj.weight[:, 0] = 0
        layer.mlp.down_proj.weight[5, 0] = 20
        for _ in range(2):
            model(torch.tensor([[1, 2, RARE]]))
            layer.mlp.down_proj.weight[5, 0] *= 60000 / outputs[-1].max()
    largest = outputs[-1].abs().flatten().topk(2).values
    assert largest[0] == pytest.approx(60000, rel=0.01)
    assert largest[1] < 1000
    model.save_pretrained(folder)
    return folder


def tokens(seed, has_rare):
    ids = random.Random(seed).choices(range(RARE), k=SEQ + 1)
    ids[9] = RARE if has_rare else ids[9]
    return ids


@pytest.mark.parametrize("chip", [1, 2, 3, 4, 5])
def test_a_lone_activation_of_60000(compare, spiky, chip):
    # It comes in the second batch, after the check on real data, which would otherwise see it.
    result, _ = compare(spiky, tokens(0, False) + tokens(1, True), f"chip={chip},hardware_errors")
    assert result["device"] == "ane (stand-in)"


def test_the_first_batch_is_right_even_with_no_rewrite(compare, spiky):
    # An engine that takes no pow cannot scale its matmuls, so only the check on real data sees the lost sum.
    _, notices = compare(spiky, tokens(1, True), "faults=16,reject_op=pow")
    assert "only with other ops" in notices


def test_smollm2_with_the_faults_of_an_m3(anegrad, compare, smollm2, root):
    ids = anegrad.json("tokenize", "--model", smollm2, "--text", (root / "LICENSE").read_text())["ids"]
    result, _ = compare(smollm2, ids[: SEQ + 1], "chip=3,hardware_errors")
    assert result["device"] == "ane (stand-in)"
