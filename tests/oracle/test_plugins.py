"""Plug-ins, new nodes on pretrained weights, and training only some parameters."""

import json
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from test_models import FP16, FP32, PROSE, load, peer_logits


@pytest.fixture(scope="module")
def bottleneck(build, root):
    """The flags that add the example's node to each layer."""
    return ("--plugin", build / "tests/oracle/bottleneck.so", "--config", root / "examples/plugin/graph.json")


@pytest.fixture
def small(random_model, tmp_path):
    """A model's folder, and the flags of a short run on it."""
    random_model(tmp_path / "model")
    (tmp_path / "prose.txt").write_text(PROSE * 4)
    recipe = ("--seq", 16, "--warmup", 0, "--lr", 0.01, "--threads", 1, "--sample-tokens", 0)
    return tmp_path / "model", (
        "train",
        "--model",
        tmp_path / "model",
        "--data",
        tmp_path / "prose.txt",
        *recipe,
    )


def changed_tensors(before, after):
    old, new = load_file(before / "model.safetensors"), load_file(after / "model.safetensors")
    return {name for name in new if name not in old or not torch.equal(old[name], new[name])}


def test_a_bottleneck_adapter_on_the_real_model(anegrad, smollm2, bottleneck, tmp_path):
    data, out = tmp_path / "log.txt", tmp_path / "out"
    winds = ["north", "south", "east", "west"]
    data.write_text(
        "".join(f"Night {d}: lamp lit, wind {winds[d * d % 7 % 4]}, gulls quiet.\n" for d in range(40))
    )
    recipe = ("--seq", 32, "--warmup", 0, "--lr", 3e-3, "--val-fraction", 0.05, "--sample-tokens", 0, *FP32)
    train = ("train", "--model", smollm2, "--data", data, *recipe)

    stock = ("--train-only", "norm", "--out", tmp_path / "stock")  # the same kernels, so the same rounding
    unchanged = anegrad.json(*train, "--steps", 0, *stock)["val_loss"]
    train += (*bottleneck, "--train-only", "bottleneck", "--out", out, "--save-every", 4)
    assert anegrad.json(*train, "--steps", 0)["val_loss"] == unchanged
    done = anegrad(*train, "--steps", 8, "--resume", "--json")
    assert "model.layers.29.bottleneck.up.weight [576,32] (zero)" in done.stderr
    after = json.loads(done.stdout)["val_loss"]
    print(f"held-out loss {unchanged:.3f} before, {after:.3f} after")
    assert after < 0.8 * unchanged

    chat = ("chat", "--model", out, "--max-tokens", 4)
    assert anegrad(*chat, *bottleneck[:2], input="Hello\n").stdout.strip()
    assert "plug-in" in anegrad.fails(*chat, input="Hello\n")
    (out / "model.safetensors").unlink()


@pytest.mark.parametrize("precision", [FP32, FP16])
def test_only_the_new_node_is_trained_and_a_resume_is_exact(anegrad, small, bottleneck, tmp_path, precision):
    folder, train = small
    train += (*bottleneck, "--train-only", "bottleneck", "--steps", 6, "--save-every", 3, *precision)
    anegrad(*train, "--out", tmp_path / "out")
    parts = [
        f"model.layers.{layer}.bottleneck.{part}.weight"
        for layer in (0, 1)
        for part in ("norm", "down", "up")
    ]
    assert changed_tensors(folder, tmp_path / "out") == set(parts)

    whole = (tmp_path / "out/model.safetensors").read_bytes()
    (tmp_path / "out/model.safetensors").unlink()
    (tmp_path / "out/checkpoints/step-000000006.safetensors").unlink()
    anegrad(*train, "--out", tmp_path / "out", "--resume")
    assert (tmp_path / "out/model.safetensors").read_bytes() == whole
    anegrad("export", "--model", tmp_path / "out", *bottleneck[:2], "--out", tmp_path / "exported")

    # The checkpoint holds no frozen weight, so it must notice another base.
    weights = load_file(folder / "model.safetensors")
    weights["model.norm.weight"] += 1
    save_file(weights, folder / "model.safetensors")
    assert "frozen" in anegrad.fails(*train, "--out", tmp_path / "out", "--resume")


def test_train_only_takes_parts_of_names(anegrad, small, tmp_path):
    folder, train = small
    train += ("--steps", 2, "--out", tmp_path / "out")
    assert '"v_prj"' in anegrad.fails(*train, "--train-only", "q_proj,v_prj", status=2)
    assert "LoRA" in anegrad.fails(*train, "--train-only", "norm", "--lora-rank", 2, status=2)
    anegrad(*train, "--train-only", "1.self_attn.q,model.norm")
    assert changed_tensors(folder, tmp_path / "out") == {
        "model.layers.1.self_attn.q_proj.weight",
        "model.norm.weight",
    }
    load(tmp_path / "out")


def test_a_config_on_a_folder_draws_only_what_is_new(anegrad, small, bottleneck, tmp_path):
    folder, train = small
    config = tmp_path / "changes.json"
    train += ("--steps", 0, "--out", tmp_path / "out", "--config", config)

    def fails(**changes):
        config.write_text(json.dumps(changes))
        return anegrad.fails(*train)

    assert 'did you mean "graph_nodes"' in fails(graph_node={})
    assert "where [60, 78] is needed" in fails(intermediate_size=78)
    assert "plug-in" in fails(graph_nodes={"layers": ["bottleneck"]})

    whole = json.loads((folder / "config.json").read_text())
    config.write_text(json.dumps(whole | {"num_hidden_layers": 3, "graph_nodes": {"0": ["attention"]}}))
    notices = anegrad(*train).stderr
    assert (
        "model.layers.2.mlp.up_proj.weight [77,60]" in notices and "does not use 4 of its tensors" in notices
    )
    assert all(name.startswith("model.layers.2.") for name in changed_tensors(folder, tmp_path / "out"))

    weights = load_file(folder / "model.safetensors")
    del weights["model.layers.1.mlp.up_proj.weight"]
    save_file(weights, folder / "model.safetensors")
    assert 'layers.1.mlp.up_proj.weight" is missing' in anegrad.fails("graph", "--model", folder, *bottleneck)


def test_every_command_with_a_model_takes_a_plug_in(anegrad, small, bottleneck, tmp_path):
    folder, train = small
    plugin, out = bottleneck[:2], tmp_path / "out"
    anegrad(*train, *bottleneck, "--steps", 1, "--out", out)
    anegrad("eval", "--model", out, "--data", tmp_path / "prose.txt", *plugin)
    anegrad("generate", "--model", out, "--prompt", "a", "--max-tokens", 2, *plugin)
    assert "bottleneck_forward" in anegrad("graph", "--model", out, *plugin).stdout
    anegrad("mil", "dump", "--model", folder, *bottleneck, "--out", tmp_path / "mil")
    assert (tmp_path / "mil/bottleneck_backward/model.mil").is_file()
    assert anegrad.json("kernels", *plugin)["nodes"]["bottleneck"] == [
        "bottleneck_forward",
        "bottleneck_backward",
    ]
    assert "bottleneck: fp16 against fp32" in anegrad("kernels", "--check", "--seq", 16, *plugin).stdout


@pytest.mark.skipif(sys.platform != "linux", reason="the compiler's flags are those of Linux")
@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("int other(void) { return 0; }", "does not export ag_status ag_plugin_register"),
        ("ag_status ag_plugin_register(ag_registry *r) { return AG_OK; }", "adds no node type"),
        ("ag_status ag_plugin_register(ag_registry *r) { return AG_ERR_FILE; }", "gave no reason"),
        (
            "int ag_later(void); ag_status ag_plugin_register(ag_registry *r) { return ag_later(); }",
            "ag_later",
        ),
        (
            "ag_status ag_plugin_register(ag_registry *r) {"
            " return ag_registry_add(r, ag_registry_type(0, 2)); }",
            'already a node type "ffn"',
        ),
    ],
)
def test_a_wrong_plug_in_is_a_clear_error(anegrad, root, tmp_path, source, message):
    (tmp_path / "wrong.c").write_text(f"#include <anegrad/kernel.h>\n{source}\n")
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-I", root / "include", "wrong.c", "-o", "wrong.so"],
        cwd=tmp_path,
        check=True,
    )
    error = anegrad.fails("kernels", "--plugin", "wrong.so", cwd=tmp_path)
    assert "wrong.so" in error and message in error


def test_a_missing_plug_in_is_a_clear_error(anegrad, root, tmp_path):
    assert "none.so: the plug-in does not exist" in anegrad.fails("kernels", "--plugin", tmp_path / "none.so")
    assert "LICENSE: cannot be loaded as a plug-in" in anegrad.fails("kernels", "--plugin", root / "LICENSE")


def test_a_plug_in_adds_a_family(anegrad, build, random_model, tmp_path):
    plugin = ("--plugin", build / "tests/oracle/family_plugin.so")
    peer = random_model(tmp_path / "model", "starcoder2", sliding_window=9, norm_epsilon=0.01)
    (tmp_path / "prose.txt").write_text(PROSE)
    flags = ("--model", tmp_path / "model", "--data", tmp_path / "prose.txt", *FP32)
    assert '"starcoder2" is not supported' in anegrad.fails("eval", *flags)

    def loss_in_transformers(model):
        tokens = list(PROSE.encode())
        return F.cross_entropy(peer_logits(model, tokens[:-1]), torch.tensor(tokens[1:])).item()

    before = anegrad.json("eval", *flags, "--seq", 300, *plugin)["loss"]
    assert before == pytest.approx(loss_in_transformers(peer), abs=1e-4)
    anegrad(
        "train",
        *flags,
        *plugin,
        "--seq",
        32,
        "--steps",
        8,
        "--warmup",
        0,
        "--lr",
        3e-3,
        "--out",
        tmp_path / "out",
    )
    assert loss_in_transformers(load(tmp_path / "out")) < before - 0.2
    anegrad("kernels", "--check", "--seq", 16, *plugin, "--config", tmp_path / "model/config.json")
