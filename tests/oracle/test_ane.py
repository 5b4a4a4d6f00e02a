"""The command with the real Neural Engine code, against the stand-in. None of this runs on Apple hardware."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from conftest import Command
from safetensors.numpy import load_file

# Grouped heads, Q/K norms, a head size of its own, and widths that need padding.
QWEN3 = {
    "model_type": "qwen3",
    "vocab_size": 261,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "tie_word_embeddings": True,
}
STEPS = 24


def machine(settings="", **variables):
    """Options for a run on a stand-in with these settings, and ANEGRAD_ANE_* variables."""
    extra = {f"ANEGRAD_ANE_{name.upper()}": str(value) for name, value in variables.items()}
    return {"env": os.environ | {"ANEGRAD_STANDIN": settings} | extra}


@pytest.fixture(scope="module")
def standin(build):
    path = build / "tests" / "anegrad-stand-in"
    if not path.is_file():
        pytest.skip("this build has no stand-in")
    return Command(path)


@pytest.fixture(scope="module")
def training(tmp_path_factory, root):
    """training(out, steps) gives the arguments of a short run."""
    config = tmp_path_factory.mktemp("config") / "config.json"
    config.write_text(json.dumps(QWEN3))
    fixed = ["train", "--config", config, "--data", root / "LICENSE", "--val-fraction", 0.2, "--threads", 1]
    fixed += ["--seq", 40, "--batch", 2, "--warmup", 4, "--lr", 3e-3, "--sample-tokens", 0, "--json"]
    return lambda out, steps=STEPS: [*fixed, "--out", out, "--steps", steps]


def weights(folder):
    return load_file(Path(folder) / "model.safetensors")


@pytest.fixture(scope="module")
def tracks_fp32(anegrad, training, tmp_path_factory):
    """Asserts that a finished run went where fp32 goes."""
    start, end = tmp_path_factory.mktemp("start"), tmp_path_factory.mktemp("end")
    exact = ["--device", "cpu", "--precision", "fp32"]
    before = json.loads(anegrad(*training(start, 0), *exact).stdout)
    after = json.loads(anegrad(*training(end), *exact).stdout)
    assert after["val_loss"] < before["val_loss"] - 1

    def check(done, folder):
        result, initial, expected = json.loads(done.stdout), weights(start), weights(end)
        errors = [
            np.linalg.norm(values - expected[name]) / np.linalg.norm(expected[name] - initial[name])
            for name, values in weights(folder).items()
        ]
        print(
            f"val_loss {result['val_loss']}, fp32 {after['val_loss']}; change in weights off by {max(errors)}"
        )
        assert result["steps"] == STEPS
        assert result["val_loss"] == pytest.approx(after["val_loss"], abs=0.01)
        assert max(errors) < 0.05
        assert "left at exit" not in done.stderr
        return result

    return check


def train_by(path, standin, arguments, folder, settings):
    """Trains by one compile path. Returns the process, and the stand-in's counts since the last restart."""
    report = folder / f"{path}.json"
    done = standin(*arguments, "--device", "ane", **machine(f"{settings},report={report}", path=path))
    counts = json.loads(report.read_text())
    assert counts["client_compiles"] == (counts["compiles"] if path == "client" else 0)
    assert "not Apple hardware" in done.stderr
    return done, counts


@pytest.mark.parametrize(
    ("path", "settings"),
    [
        ("client", "chip=1,macos=15,hardware_errors"),
        ("memory", "chip=5,macos=27,shuffle,pad_planes,cancel_every=7"),
    ],
)
def test_training_tracks_fp32(standin, training, tracks_fp32, tmp_path, path, settings):
    done, counts = train_by(path, standin, training(tmp_path / "run"), tmp_path, settings)
    assert tracks_fp32(done, tmp_path / "run")["device"] == "ane (stand-in)"
    assert counts["compiles"] < 16


def test_a_baked_run_restarts_and_ends_as_an_unlimited_one(standin, training, tracks_fp32, tmp_path):
    def baked(path, settings):
        arguments = [*training(tmp_path / path), "--weights", "baked"]
        done, counts = train_by(path, standin, arguments, tmp_path, settings)
        tracks_fp32(done, tmp_path / path)
        return (
            "restarting at step" in done.stderr,
            counts,
            (tmp_path / path / "model.safetensors").read_bytes(),
        )

    restarted, _, limited = baked("client", "macos=15,compile_limit=119,shuffle")
    assert restarted
    restarted, counts, unlimited = baked("memory", "macos=27,unload_removes")
    assert not restarted
    assert counts["compiles"] > 119
    assert limited == unlimited


def counted(standin, folder, *arguments):
    """The stand-in's counts for a whole run."""
    report = folder / "counts.json"
    standin(*arguments, **machine(f"report={report}"))
    return json.loads(report.read_text())


@pytest.mark.parametrize(
    ("settings", "cause", "device"),
    [
        ("hide=_ANERequest", "_ANERequest", "cpu"),
        ("reject_kernel=4", "ANECCompile() FAILED", "ane+cpu (stand-in)"),
        ("corrupt_kernel=3", "self-check", "ane+cpu (stand-in)"),
    ],
)
def test_a_mac_that_cannot_run_every_kernel(
    standin, training, tracks_fp32, tmp_path, settings, cause, device
):
    done = standin(*training(tmp_path / "auto"), **machine(settings))
    assert cause in done.stderr
    if device == "cpu":  # at the CPU's own precision
        assert json.loads(done.stdout)["device"] == device
    else:
        assert tracks_fp32(done, tmp_path / "auto")["device"] == device

    message = standin.fails(*training(tmp_path / "ane"), "--device", "ane", **machine(settings))
    for part in (cause, "Apple M4", "macOS 26.0", *([] if device == "cpu" else [": k"])):
        assert part in message


def test_an_engine_that_fails_at_step_20(standin, training, tracks_fp32, tmp_path):
    # A run of no steps has the two start-up checks and the final validation.
    none, some = (counted(standin, tmp_path, *training(tmp_path / str(n), n))["evaluations"] for n in (0, 19))
    failing = machine(f"chip=2,fail_from={some - none + 3}")
    done = standin(*training(tmp_path / "auto"), **failing)
    assert "going on by CPU" in done.stderr
    assert tracks_fp32(done, tmp_path / "auto")["device"] == "cpu (stand-in)"

    required = [*training(tmp_path / "ane"), "--device", "ane"]
    message = standin.fails(*required, **failing)
    for part in ("kFwdAttn", "Apple M2", "macOS 26.0", "stopped at step 19", "the last checkpoint is"):
        assert part in message
    tracks_fp32(standin(*required, "--resume"), tmp_path / "ane")


def test_a_lean_run_resumes_exactly(standin, training, tmp_path):
    words = [*training(tmp_path, 6), "--device", "ane", "--lean", "--save-every", 3]
    standin(*words)
    unbroken = (tmp_path / "model.safetensors").read_bytes()
    (tmp_path / "model.safetensors").unlink()
    (tmp_path / "checkpoints/step-000000006.safetensors").unlink()
    assert "resuming from step 3" in standin(*words, "--resume").stderr
    assert (tmp_path / "model.safetensors").read_bytes() == unbroken


def test_a_run_ends_although_a_call_never_returns(standin, training, tmp_path):
    done = standin(*training(tmp_path, 6), **machine("hang_evaluate=40", timeout=1))
    assert "did not answer" in done.stderr
    assert json.loads(done.stdout)["steps"] == 6


@pytest.mark.parametrize("form", ["inputs", "baked"])
def test_generation_gives_the_tokens_of_fp16_on_the_cpu(anegrad, standin, random_model, tmp_path, form):
    random_model(tmp_path, "qwen3")
    prompt = ["generate", "--model", tmp_path, "--prompt", "Now is the winter of our discontent. " * 2]
    prompt += ["--max-tokens", 48, "--temperature", 1, "--seed", 5, "--threads", 1, "--weights", form]
    expected = anegrad.json(*prompt, "--device", "cpu", "--precision", "fp16")["ids"]
    assert len(set(expected)) > 8
    assert standin.json(*prompt, "--device", "ane", **machine("shuffle"))["ids"] == expected


def test_a_pretrained_model_passes_the_self_check_and_generates(anegrad, standin, smollm2):
    prompt = ["generate", "--model", smollm2, "--prompt", "The capital of France is"]
    prompt += ["--max-tokens", 6, "--temperature", 0, "--threads", 1]
    expected = anegrad.json(*prompt, "--device", "cpu", "--precision", "fp16")
    assert "Paris" in expected["text"]
    assert standin.json(*prompt, "--device", "ane", "--weights", "baked")["ids"] == expected["ids"]


@pytest.mark.usefixtures("standin")
def test_the_cost_of_a_step(build, root):
    count_step = Command(build / "tests" / "standin" / "count_step")
    config = root / "examples" / "configs" / "stories110m.json"
    # A weight has at least 768 x 768 elements. Of the host's activations, only the head's are as large.
    step = json.loads(count_step(config, 1, 256, **machine(f"modelled_time,large={2 * 768 * 768}")).stdout)
    print(step)
    layers, head_pieces = 12, 2
    assert step["evaluations"] <= 4 * layers + 2
    assert step["most_programs"] <= 16
    assert step["compiles"] == step["loads"] == step["surfaces_made"] == 0
    assert step["large_writes"] == 7 * layers + 2 * head_pieces  # each piece's weight and gradient
    computed = json.loads(count_step(config.with_name("tiny.json"), 12, 64, **machine("chip=4")).stdout)
    assert computed["bytes_from_host"] > 0  # a step that only sleeps counts no bytes or copies
    assert computed["host_copies"] == 0


def readings(report, section):
    return {row["name"]: row for row in report["readings"] if row["section"] == section}


def test_the_doctor_checks_each_kernel_and_probes_the_rules(standin):
    report = standin.json("doctor", "--threads", 1, **machine("chip=1,macos=27"))
    assert (report["ane"], report["failures"]) == (True, 0)
    assert readings(report, "machine")["chip"]["text"] == "Apple M1 (stand-in)"
    assert readings(report, "framework")["-[_ANEClient loadModel:options:qos:error:]"]["text"] == "B@:@@I^@"
    assert {"start-up", "client", "memory"} == set(readings(report, "neural engine"))
    assert readings(report, "known faults")["a sum of 40000 gives 0"]["text"] == "no"
    assert readings(report, "compiled bundle")["port i00"]["value"] == 128 * 64 * 2
    assert readings(report, "probes")["shared events on the engine"]["text"] == "works"
    assert "kAttnBwd" in readings(report, "kernels for this chip")
    for section in ("training kernels", "baked kernels"):
        kernels = readings(report, section)
        assert {"kFwdAttn", "kFwdFFN", "kFFNBwd", "kSdpaBwd1", "kSdpaBwd2", "kQKVb"} <= set(kernels)
        assert all(row["value"] < 1 for row in kernels.values())
    failed = {name for name, row in readings(report, "probes").items() if row["failed"]}
    assert {"two weight files", "a matmul that sums to 40000", "a width slice that holds 5000"} <= failed
    assert "concat on axis 2" not in failed
    int8 = {name: row for name, row in readings(report, "probes").items() if name.startswith("int8")}
    assert len(int8) == 6 and not failed & set(int8)


def test_the_doctor_names_what_is_wrong(anegrad, standin):
    broken = standin("doctor", "--threads", 1, **machine("reject_kernel=2,hide=_ANEInMemoryModel")).stdout
    for part in ("kFwdAttn", "FAILS: compiling failed", "its class is missing", "works in part"):
        assert part in broken
    assert "virtual machine has no Neural Engine" in standin("doctor", **machine("virtual_machine")).stdout
    assert anegrad.json("doctor")["ane"] is False


def test_the_doctor_and_auto_keep_off_an_ultra_before_macos_27(standin, training, tmp_path):
    ultra = machine(f"chip=3,tier=Ultra,macos=26,report={tmp_path / 'counts.json'}")
    for arguments in (["doctor"], training(tmp_path / "run", 1)):
        done = standin(*arguments, **ultra)
        assert "kernel panics" in done.stdout + done.stderr
        assert json.loads((tmp_path / "counts.json").read_text())["evaluations"] == 0


def test_the_doctor_describes_a_compiled_bundle(anegrad, root, tmp_path):
    binary = (root / "tests/fuzz/seeds/hwx/two_segments.hwx").read_bytes()
    (tmp_path / "main").mkdir()
    (tmp_path / "main" / "model.hwx").write_bytes(binary)
    (tmp_path / "H16G.e5").write_bytes(bytes(2000))
    rows = readings(anegrad.json("doctor", "--bundle", tmp_path), "compiled bundle")
    assert (rows["H16G.e5"]["value"], rows["main/model.hwx"]["value"]) == (2000, len(binary))
    assert (rows["compiled for"]["text"], rows["segment __KERN_0"]["value"]) == ("M4", 8192)
    (tmp_path / "cut.hwx").write_bytes(binary[:100])
    assert "cut.hwx: it ends inside" in anegrad.fails("doctor", "--bundle", tmp_path / "cut.hwx", "--json")


def test_auto_decodes_on_the_cpu_and_the_engine_takes_a_power_of_two_of_keys(standin, random_model, tmp_path):
    random_model(tmp_path)
    prompt = [
        "generate",
        "--model",
        tmp_path,
        "--prompt",
        "Now",
        "--max-tokens",
        260,
        "--threads",
        1,
        "--json",
    ]
    assert json.loads(standin(*prompt).stdout)["device"] == "cpu"
    done = standin(*prompt, "--device", "ane", **machine("disputed"))
    assert json.loads(done.stdout)["device"] == "ane (stand-in)"
    assert "other ops" not in done.stderr


def test_bench_on_either_device(anegrad, standin):
    quick = ["bench", "--seconds", 0.005, "--threads", 1]
    on_cpu, on_standin = anegrad.json(*quick, "--device", "cpu"), standin.json(*quick, "--device", "ane")
    for report in (on_cpu, on_standin):
        assert not any(row["failed"] for row in report["readings"])
        assert len(readings(report, "dispatch")) == 5
        assert len(readings(report, "throughput")) == 3
        assert set(readings(report, "compile")) == {"cold cache", "warm cache"}
        assert readings(report, "working set")
        assert all(row["value"] > 0 for row in report["readings"] if row["section"] != "power")
    assert readings(on_cpu, "power")["at the peak"]["text"] == "unavailable"
    assert 0 < readings(on_standin, "power")["at the peak"]["value"] < 1
    assert all(
        row["text"].startswith("estimate for m4: ") for row in readings(on_standin, "throughput").values()
    )
    assert not readings(on_cpu, "int8")
    estimates = {name: float(row["text"].split()[-1]) for name, row in readings(on_standin, "int8").items()}
    assert estimates["int8 constants and activations"] > 1.2 * estimates["int8 constants"]
    assert estimates["int8 inputs"] > estimates["fp16 inputs"]
    assert on_standin["device"] == "ane (stand-in)"
