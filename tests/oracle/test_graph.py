"""The graph and kernels commands, and what transformers makes of a custom graph."""

import json
import re

import pytest

CONFIG = {
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
SIX = {"kFwdAttn", "kFwdFFN", "kFFNBwd", "kSdpaBwd1", "kSdpaBwd2", "kQKVb"}


@pytest.fixture
def config(tmp_path):
    def write(**changes):
        (tmp_path / "config.json").write_text(json.dumps(CONFIG | changes))
        return tmp_path / "config.json"

    return write


def test_transformers_refuses_a_custom_graph(anegrad, config, root, tmp_path):
    from transformers import AutoModelForCausalLM

    swapped = config(graph_nodes={"1": ["ffn", "attention"]})  # with the very tensors of a stock model
    run = ["--data", root / "LICENSE", "--seq", 32, "--threads", 1]
    anegrad("train", "--config", swapped, "--steps", 2, "--out", tmp_path / "out", *run)
    assert anegrad.json("eval", "--model", tmp_path / "out", *run)["loss"] > 0
    with pytest.raises(ValueError, match="anegrad"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "out")


def test_an_unregistered_node_is_named(anegrad, config):
    assert '"geglu"' in anegrad.fails("graph", "--config", config(graph_nodes={"0": ["geglu"]}), "--json")


def test_the_plan_has_the_six_kernels_and_connected_buffers(anegrad, config):
    plan = anegrad.json("graph", "--config", config(), "--seq", 64, "--precision", "fp16", "--device", "cpu")
    on_device = [task["kernel"] for task in plan["tasks"] if task["lane"] == "device" and task["prefix"]]
    assert sorted(on_device) == sorted(2 * list(SIX))
    for index, task in enumerate(plan["tasks"]):
        for port in task["inputs"]:
            if port["kind"] == "buffer":
                assert port["writer"] < index
                assert port in plan["tasks"][port["writer"]]["outputs"]


def test_the_plans_flops_are_those_of_the_formula(anegrad, config):
    plan = anegrad.json("graph", "--config", config(), "--seq", 50, "--batch", 3, "--precision", "fp32")
    weights = 2 * (4 * 64 * 64 + 3 * 64 * 96) + 256 * 64
    attention = 2 * 2 * 64 * (50 + 1) / 2  # two layers, two products, and the unmasked half
    assert plan["flops"] == sum(task["flops"] for task in plan["tasks"]) == 6 * 150 * (weights + attention)


def test_the_table_and_the_drawing_show_the_same_tasks(anegrad, config):
    flags = ["graph", "--config", config(), "--lora-rank", 2, "--recompute"]
    tasks = anegrad.json(*flags)["tasks"]
    drawing = anegrad(*flags, "--dot").stdout
    assert re.findall(r"<b>(.*?)</b>", drawing) == [task["kernel"] for task in tasks]
    edges = {
        (port["writer"], i) for i, task in enumerate(tasks) for port in task["inputs"] if "writer" in port
    }
    assert sorted((int(a), int(b)) for a, b in re.findall(r"t(\d+) -> t(\d+)", drawing)) == sorted(edges)
    assert f"\n{len(tasks)} tasks" in anegrad(*flags).stdout


def test_kernels_lists_the_six(anegrad):
    nodes = anegrad.json("kernels")["nodes"]
    assert list(nodes) == ["embedding", "attention", "ffn", "head"]
    assert {*nodes["attention"], *nodes["ffn"]} == SIX
    assert set(anegrad("kernels").stdout.split()) > SIX


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_the_built_in_nodes_pass_their_check(anegrad, precision):
    report = anegrad.json("kernels", "--check", "--device", "cpu", "--precision", precision, "--seq", 21)
    assert not any(row["failed"] for row in report["readings"])
    assert {row["name"] for row in report["readings"] if row["section"].endswith("ANE rules")} > SIX
    assert "embedding: finite differences" in {row["section"] for row in report["readings"]}


GOLDEN_PLANS = {
    "fp32": ["--precision", "fp32"],
    "bf16_lora": ["--precision", "bf16", "--lora-rank", 4],
    "fp16": ["--precision", "fp16"],
    "fp16_fused_recompute": ["--precision", "fp16", "--norm", "fused", "--dw", "device", "--recompute"],
}
PASSES = ["build", "scale", "autodiff", "recompute", "legalize", "place", "dequantize", "probe"]
PASSES += ["partition", "rematerialize", "outline", "buffers"]


@pytest.mark.parametrize("name", GOLDEN_PLANS)
def test_small_plans_are_unchanged(anegrad, config, root, name):
    printed = anegrad("graph", "--config", config(), "--seq", 24, "--device", "cpu", *GOLDEN_PLANS[name])
    assert printed.stdout == (root / "tests/golden" / f"plan_{name}.txt").read_text()


def test_the_ir_is_printed_after_each_pass(anegrad, config, root):
    flags = ["--config", config(), "--seq", 24, "--precision", "fp16", "--recompute"]
    texts = {name: anegrad("graph", *flags, "--after", name).stdout for name in PASSES}
    assert "backward" not in texts["build"]
    assert "backward" in texts["autodiff"]
    assert len(texts["build"]) < len(texts["scale"]) < len(texts["autodiff"]) < len(texts["recompute"])
    assert "kFwdAttn" not in texts["place"] and all(name in texts["partition"] for name in SIX)
    manual = (root / "docs/architecture.md").read_text()
    assert all(f"| `{name}` |" in manual for name in PASSES)
    assert ", ".join(PASSES) in anegrad.fails("graph", *flags, "--after", "nothing", status=2)
