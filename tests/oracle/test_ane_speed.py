"""The cost model, and the plan for a chip. Every time is an estimate: none of this runs on a Mac."""

import json
import statistics

import pytest
from ane_timings import fit, predict, program_text, read_rows

PROGRAM = "program(1.3) {{ func main<ios18>({inputs}) {{\n{body}\n}} -> (y); }}"


def half(*shape):
    return f"tensor<fp16, {list(shape)}>"


@pytest.fixture
def cost(anegrad, tmp_path):
    def estimate(text, chip="m4"):
        (tmp_path / "model.mil").write_text(text)
        return anegrad.json("mil", "cost", tmp_path / "model.mil", "--chip", chip)

    return estimate


def matmul(m, k, tokens):
    inputs = f"{half(1, 1, m, k)} w, {half(1, 1, k, tokens)} x"
    return PROGRAM.format(inputs=inputs, body=f"{half(1, 1, m, tokens)} y = matmul(x = w, y = x);")


def test_the_median_error_on_timings_that_it_was_not_fitted_to(cost, reference_path):
    fitted, held_out = read_rows(reference_path("ane/timings.tsv"))
    assert len(held_out) > 30
    estimates = {row: row.calls * cost(program_text(row), row.chip)["ms"] for row in fitted + held_out}
    errors = [abs(estimates[row] / row.ms - 1) for row in held_out]
    print(f"median {statistics.median(errors):.1%}, worst {max(errors):.0%}, of {len(errors)} rows")
    assert statistics.median(errors) <= 0.2

    # The library's constants are those that the fitted rows alone give.
    constants = fit(fitted) | {"copy_gb_per_s": float("inf")}
    assert statistics.median(abs(estimates[row] / predict(row, constants) - 1) for row in fitted) < 0.005


def test_a_cost_worked_out_by_hand(cost):
    # A tile is 256 tokens at this depth, so the 3 MiB weight is read 4 times, at 51.6 GB/s.
    estimate = cost(matmul(768, 2048, 1024))
    assert estimate["flops"] == 2 * 768 * 2048 * 1024
    weight, activations = 2 * 768 * 2048, 2 * (2048 + 768) * 1024
    # The larger of two inputs counts as the weight, and here that is x: 768 tokens make 3 tiles.
    assert estimate["matmul_ms"] == pytest.approx(3 * 2 * 2048 * 1024 / 51.6e6)
    assert estimate["transfer_ms"] == pytest.approx((weight + activations - 2 * 2048 * 1024) / 51.6e6)
    assert estimate["ms"] == pytest.approx(0.0705 + estimate["matmul_ms"] + estimate["transfer_ms"])


def test_the_cost_has_the_reported_cliffs(cost):
    assert cost(matmul(4096, 4096, 64))["ms"] > 1.5 * cost(matmul(4608, 4608, 64))["ms"]
    assert cost(matmul(4096, 4096, 64), "m1")["ms"] < cost(matmul(4608, 4608, 64), "m1")["ms"]
    assert cost(matmul(3072, 14336, 2048))["ms"] > 2.5 * 14 * cost(matmul(3072, 1024, 2048))["matmul_ms"]


def test_what_has_no_cost_is_named(anegrad, tmp_path):
    path = tmp_path / "model.mil"
    path.write_text(matmul(64, 64, 64).replace("64, 64]> x", "64, ?]> x"))
    assert "model.mil: line 1: input x" in anegrad.fails("mil", "cost", path, "--chip", "m4")
    assert "m3-ultra, m4, m4-pro" in anegrad.fails("mil", "cost", path, "--chip", "M4 Max", status=2)
    assert "--chip" in anegrad.fails("mil", "cost", path, status=2)


@pytest.fixture(scope="module")
def stories(anegrad, root):
    return lambda *flags: anegrad.json(
        "graph", "--config", root / "examples/configs/stories110m.json", *flags
    )


def test_the_plan_for_an_m4_is_estimated_to_be_faster(stories):
    alone, batched = stories("--chip", "m4"), stories("--chip", "m4", "--batch", 4, "--accum", 2)
    assert alone["estimated_ms"] <= 0.8 * alone["six_kernels_ms"]
    assert (batched["tokens"], batched["chip"]) == (2048, "m4")
    assert batched["estimated_ms"] / 8 <= 35
    for step in (alone, batched):
        lanes = step["lanes"].values()
        assert max(lane["ms"] for lane in lanes) < step["estimated_ms"] < sum(lane["ms"] for lane in lanes)
        assert step["engine_idle_ms"] == pytest.approx(
            step["estimated_ms"] * (1 - step["lanes"]["engine"]["share"])
        )
    assert "estimated_ms" not in stories("--device", "cpu", "--precision", "fp16")


def test_weight_gradients_go_where_the_model_says_or_the_user_does(stories):
    def host_share(*flags):
        tasks = stories(*flags)["tasks"]
        assert {"kAttnBwd", "kFFNBwd"} <= {task["kernel"] for task in tasks}
        return sum(task["flops"] for task in tasks if task["lane"] == "host") / sum(t["flops"] for t in tasks)

    assert host_share("--chip", "m4", "--batch", 4) == 0
    assert host_share("--chip", "m4", "--batch", 4, "--dw", "cblas") > 0.3
    assert host_share("--chip", "m1-ultra") > 0.3  # a slow engine beside a fast host
    assert host_share("--chip", "m1-ultra", "--dw", "device") == 0


@pytest.mark.parametrize("chip", ["m1", "m3-ultra", "m4"])
def test_a_chips_programs_keep_its_rules(anegrad, root, tmp_path, chip):
    config = json.loads((root / "examples/configs/stories110m.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 1}))
    dump = ["mil", "dump", "--config", tmp_path / "config.json", "--out"]
    paths = anegrad(*dump, tmp_path / chip, "--chip", chip).stdout.split()
    anegrad("mil", "check", *paths, "--chip", chip)
    anegrad(*dump, tmp_path / "six")
    assert {"kSdpaBwd1", "kSdpaBwd2", "kQKVb"} <= {path.name for path in (tmp_path / "six").iterdir()}
    assert (tmp_path / chip / "kAttnBwd").is_dir()
    assert "exp(" in (tmp_path / chip / "kFwdFFN/model.mil").read_text()
    assert ("reduce_max(" in (tmp_path / chip / "kFwdAttn/model.mil").read_text()) == (chip == "m3-ultra")
    assert (tmp_path / chip / "kHeadBwd/model.mil").read_text().count("matmul(") >= 32000 / 1024


def test_the_node_check_gives_estimates(anegrad):
    rows = [row for row in anegrad.json("kernels", "--check")["readings"] if "ANE time" in row["section"]]
    assert {"kFwdAttn", "kAttnBwd", "kFwdFFN"} <= {row["name"] for row in rows}
    assert all(
        row["unit"] == "ms" and row["value"] > 0.2 and "estimate for m4" in row["text"] for row in rows
    )
