"""The mil commands, with Apple's coremltools as the independent judge of types, values and blob files."""

import json
import os

import numpy as np
import pytest
from conftest import ROOT, SMALL_CONFIG, Command
from coreml_peer import Program, evaluate_op
from coremltools.converters.mil.mil.ops.registry import SSAOpRegistry
from safetensors.numpy import load_file, save_file

PROVEN_OPS = {"const", "conv", "matmul", "add", "sub", "mul", "pow", "sigmoid", "softmax", "reduce_sum"}
PROVEN_OPS |= {"reshape", "transpose", "slice_by_size", "concat"}
BLOCK_KERNELS = {"kFwdAttn", "kFwdFFN", "kFFNBwd", "kSdpaBwd1", "kSdpaBwd2", "kQKVb"}
SQUARE = """program(1.3)
{
    func main<ios18>(tensor<fp16, [1, 2, 1, 64]> x) {
            tensor<fp16, [1, 2, 1, 64]> y = mul(x = x, y = x);
        } -> (y);
}
"""


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def run(anegrad, folder, inputs, *flags):
    save_file(inputs, folder / "in.safetensors")
    files = ["--in", folder / "in.safetensors", "--out", folder / "out.safetensors"]
    done = anegrad("mil", "run", folder, *files, "--device", "cpu", "--threads", 1, *flags)
    return load_file(folder / "out.safetensors"), done.stderr


def random_values(random, shape):
    """A port of one row is a range scale. One near 0 would push its products below fp16's range."""
    return random.uniform(*((0.5, 1) if shape[1] == 1 else (-0.5, 0.5)), shape).astype(np.float16)


def dump(anegrad, config, folder, *flags):
    anegrad("mil", "dump", "--config", config, "--out", folder, *flags)
    programs = sorted(folder.iterdir())
    assert {program.name for program in programs} >= BLOCK_KERNELS
    return programs


@pytest.mark.parametrize(
    "config", sorted((ROOT / "examples/configs").glob("*.json")), ids=lambda path: path.stem
)
def test_dumped_programs_keep_the_rules_and_have_apples_types(anegrad, config, tmp_path):
    programs = dump(anegrad, config, tmp_path, "--seq", 256)
    for chip in ("m1", "m2", "m3", "m4", "m5"):
        assert ": error:" not in anegrad("mil", "check", *programs, "--chip", chip).stdout
    for folder in programs:
        program = Program(folder)
        assert program.ops() <= PROVEN_OPS
        program.check_types()


@pytest.mark.parametrize(
    ("family", "flags"),
    [("qwen3", ["--norm", "fused", "--dw", "device", "--batch", 2]), ("qwen2", ["--weights", "baked"])],
)
def test_dumped_programs_give_apples_values(anegrad, family, flags, tmp_path):
    config = tmp_path / "config.json"
    config.write_text(
        json.dumps(SMALL_CONFIG | {"model_type": family, "head_dim": 14, "initializer_range": 0.13})
    )
    random = np.random.default_rng(0)
    ops = set()
    for folder in dump(anegrad, config, tmp_path / "dump", "--seq", 23, *flags):
        program = Program(folder)
        ops |= program.ops()
        inputs = {port.name: random_values(random, port.shape) for port in program.inputs}
        expected = program.evaluate(inputs)
        # fp16 rounds each of some dozens of ops by up to 2^-11.
        for precision, bound in (("fp32", 1e-5), ("fp16", 1e-2)):
            actual, notices = run(anegrad, folder, inputs, "--precision", precision)
            assert "out of fp16's range" not in notices
            assert actual.keys() == expected.keys()
            for name in expected:
                assert relative_error(actual[name], expected[name]) < bound, (folder.name, precision, name)
    assert ("conv" in ops) == ("baked" in flags)


@pytest.mark.parametrize("weights", ["inputs", "baked"])
def test_int8_programs_have_apples_types_and_values(anegrad, weights, tmp_path):
    config = tmp_path / "config.json"
    sizes = {"hidden_size": 96, "intermediate_size": 160, "head_dim": 16, "num_hidden_layers": 1}
    config.write_text(json.dumps(SMALL_CONFIG | sizes | {"model_type": "llama", "initializer_range": 0.1}))
    flags = ["--seq", 23, "--lora-rank", 4, "--quantize", "q4_0", "--weights", weights]
    random = np.random.default_rng(0)
    ops = set()
    for folder in dump(anegrad, config, tmp_path / "dump", *flags):
        program = Program(folder)
        ops |= program.ops()
        program.check_types()
        assert ": error:" not in anegrad("mil", "check", folder).stdout
        if weights == "baked":
            inputs = {port.name: random_values(random, port.shape) for port in program.inputs}
            actual, _ = run(anegrad, folder, inputs, "--precision", "fp32")
            for name, expected in program.evaluate(inputs).items():
                assert relative_error(actual[name], expected) < 1e-5, (folder.name, name)
    assert ops - PROVEN_OPS == (
        {"constexpr_blockwise_shift_scale"}
        if weights == "baked"
        else {"dequantize", "tensor_buffer_to_tensor<ios17>"}
    )


def test_run_gives_apples_value_for_the_other_int8_forms(anegrad, tmp_path):
    x = np.random.default_rng(0).uniform(-3, 3, (2, 3)).astype(np.float32)
    data, scale = np.array([[1, -128, 3], [127, 5, -6]], np.int8), np.array([0.5, 0.25, 0.015625], np.float32)
    scales = f"axis = int32(1), scale = tensor<fp32, [3]>({scale.tolist()})"
    (tmp_path / "model.mil").write_text(
        f"""program(1.3) {{ func main<ios18>(tensor<fp32, [2, 3]> x) {{
            tensor<fp32, [2, 3]> w = constexpr_affine_dequantize()[{scales}, zero_point = int8(0),
                quantized_data = tensor<int8, [2, 3]>({data.tolist()})];
            tensor<int8, [2, 3]> q = quantize(input = x, output_dtype = string("int8"), {scales});
            tensor<fp32, [2, 3]> d = dequantize(input = q, {scales});
            tensor<fp32, [2, 3]> y = add(x = d, y = w);
        }} -> (y); }}"""
    )
    along = {"scale": scale, "axis": 1}
    (w,) = evaluate_op(
        "constexpr_affine_dequantize", along | {"quantized_data": data, "zero_point": np.int8(0)}
    )
    (q,) = evaluate_op("quantize", along | {"input": x, "output_dtype": "int8"})
    (d,) = evaluate_op("dequantize", along | {"input": q})
    for precision, bound in (("fp32", 1e-6), ("fp16", 1e-3)):
        actual, _ = run(anegrad, tmp_path, {"x": x}, "--precision", precision)
        assert relative_error(actual["y"], d + w) < bound


class Tensor:
    """A run-time operand, drawn at random."""

    def __init__(self, *shape, low=-2):
        self.value = np.random.default_rng(shape).uniform(low, 2, shape).astype(np.float32)


def type_text(value):
    element = {"f": "fp32", "i": "int32", "b": "bool", "U": "string"}[value.dtype.kind]
    return f"tensor<{element}, {list(value.shape)}>"


X = Tensor(2, 3, 4, 6)
POSITIVE = Tensor(3, 5, low=0.1)
OPS = [
    *[(op, {"x": X}) for op in ("identity", "exp", "tanh", "square", "softmax", "reduce_sum")],
    ("sqrt", {"x": POSITIVE}),
    ("rsqrt", {"x": POSITIVE, "epsilon": 0.25}),
    ("pow", {"x": POSITIVE, "y": -1.5}),
    ("real_div", {"x": Tensor(2, 3, 1), "y": POSITIVE}),
    ("sub", {"x": 0.5, "y": X}),
    ("gelu", {"x": X, "mode": "TANH_APPROXIMATION"}),
    ("gelu", {"x": X, "mode": "SIGMOID_APPROXIMATION"}),
    ("reshape", {"x": X, "shape": [4, -1, 2, 1, 3]}),
    ("transpose", {"x": X, "perm": [2, 0, -1, 1]}),
    ("expand_dims", {"x": POSITIVE, "axes": [0, -1]}),
    ("squeeze", {"x": Tensor(1, 3, 1, 2), "axes": [2]}),
    ("slice_by_size", {"x": X, "begin": [1, 0, -3, 2], "size": [1, -1, 2, -1]}),
    ("slice_by_index", {"x": X, "begin": [1, 0, -3, 2], "end": [2, 0, 9, -1],
                        "end_mask": [False, True, False, False],
                        "squeeze_mask": [True, False, False, False]}),
    ("split", {"x": X, "axis": -1, "num_splits": 3}),
    ("split", {"x": X, "axis": 2, "split_sizes": [1, 3]}),
    ("tile", {"x": POSITIVE, "reps": [5, 2]}),
    ("concat", {"values": tuple(Tensor(3, n) for n in range(1, 12)), "axis": -1}),
    ("stack", {"values": (POSITIVE, Tensor(3, 5)), "axis": 1}),
    ("reduce_mean", {"x": X, "axes": [1, -1], "keep_dims": False}),
    ("reduce_l2_norm", {"x": X, "axes": [2], "keep_dims": True}),
    ("reduce_sum_square", {"x": X, "axes": [0]}),
    ("layer_norm", {"x": X, "axes": [1], "epsilon": 0.125, "gamma": [0.5, 1, 2], "beta": [1, 0, -0.5]}),
    ("matmul", {"x": X, "y": Tensor(3, 4, 5), "transpose_x": True}),
    ("matmul", {"x": Tensor(6), "y": X, "transpose_y": True}),
    ("linear", {"x": Tensor(4, 5, 3), "weight": [[1, 2, 3], [-1, 0.5, 0]], "bias": [0.25, -4]}),
    ("scaled_dot_product_attention",
     {"query": X, "key": Tensor(2, 3, 5, 6), "value": Tensor(2, 3, 5, 7), "attn_mask": Tensor(1, 1, 4, 5)}),
]  # fmt: skip


@pytest.mark.parametrize(("op", "arguments"), OPS, ids=[op for op, _ in OPS])
def test_run_gives_apples_value_for_each_op(anegrad, op, arguments, tmp_path):
    inputs = {}

    def as_text(argument):
        """Returns its text and its value."""
        if isinstance(argument, tuple):
            texts, values = zip(*map(as_text, argument), strict=True)
            return f"({', '.join(texts)})", values
        if isinstance(argument, Tensor):
            name = f"in{len(inputs)}"
            inputs[name] = argument.value
            return name, argument.value
        return f"{type_text(np.array(argument))}({json.dumps(argument)})", argument

    written = {key: as_text(argument) for key, argument in arguments.items()}
    expected = evaluate_op(op, {key: value for key, (_, value) in written.items()})
    ports = ", ".join(f"{type_text(value)} {name}" for name, value in inputs.items())
    results = ", ".join(f"{type_text(value)} out{i}" for i, value in enumerate(expected))
    call = ", ".join(f"{key} = {text}" for key, (text, _) in written.items())
    names = ", ".join(f"out{i}" for i in range(len(expected)))
    (tmp_path / "model.mil").write_text(
        f"program(1.3) {{ func main<ios18>({ports}) {{ {results} = {op}({call}); }} -> ({names}); }}"
    )
    for precision, bound in [("auto", 1e-5)] + [("fp16", 4e-3)] * (op != "exp"):
        actual, _ = run(anegrad, tmp_path, inputs, "--precision", precision)
        for i, value in enumerate(expected):
            assert relative_error(actual[f"out{i}"], value) < bound, precision


def test_the_checker_knows_every_op_of_apples(anegrad, tmp_path):
    ops = [op for op in SSAOpRegistry.core_ops if not op.startswith("_")]
    body = "".join(f"{op}();\n" for op in [*ops, "invented"])
    (tmp_path / "model.mil").write_text(f"program(1.3) {{ func main<ios18>(fp16 x) {{ {body} }} -> (x); }}")
    findings = anegrad("mil", "check", tmp_path, status=1).stdout.splitlines()
    (unknown,) = [line for line in findings if "no such op" in line]
    assert "invented" in unknown


def test_apples_own_programs_are_never_called_malformed(anegrad, reference_path):
    samples = sorted(reference_path("mil-samples").glob("*/model.mil"))
    findings = anegrad("mil", "check", *samples, status=1).stdout
    assert "[no-state-ops]" in findings
    assert "[static-shapes]" in findings
    for rule in ("well-formed", "typed-args", "explicit-args"):
        assert f"[{rule}]" not in findings


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_fmt_reads_text_as_editors_save_it(anegrad, encoding, tmp_path):
    (tmp_path / "a.mil").write_bytes(SQUARE.replace("    ", "\t").replace("\n", "\r\n").encode(encoding))
    assert anegrad("mil", "fmt", tmp_path / "a.mil").stdout == SQUARE


def test_check_fails_on_errors_alone(anegrad, tmp_path):
    path = tmp_path / "a.mil"
    path.write_text(SQUARE.replace("64", "32"))
    assert f"{path}:3: warning: input x (fp16 [1,2,1,32])" in anegrad("mil", "check", path).stdout
    path.write_text(SQUARE.replace("fp16", "fp32"))
    assert "[fp16-ports]" in anegrad("mil", "check", path, status=1).stdout
    assert "[fp16-ports]" not in anegrad("mil", "check", path, "--chip", "m4").stdout
    anegrad.fails("mil", "check", path, "--chip", "m9", status=2)
    path.write_text(SQUARE.replace(";", "", 1))
    assert f"{path}: line 5, column 9: expected ';'" in anegrad.fails("mil", "check", path)
    assert "absent.mil" in anegrad.fails("mil", "fmt", tmp_path / "absent.mil")


def test_run_names_an_input_that_is_absent_or_misshapen(anegrad, tmp_path):
    (tmp_path / "model.mil").write_text(SQUARE)
    for name, shape in (("z", (1, 2, 1, 64)), ("x", (1, 64, 1, 2))):
        save_file({name: np.ones(shape, np.float32)}, tmp_path / "in")
        message = anegrad.fails("mil", "run", tmp_path, "--in", tmp_path / "in", "--out", tmp_path / "out")
        assert str(tmp_path / "in") in message
        assert " x" in message.replace('"', " ")
        assert not (tmp_path / "out").exists()


def test_run_redoes_an_overflow_in_fp32(anegrad, tmp_path):
    (tmp_path / "model.mil").write_text(SQUARE)
    outputs, notices = run(
        anegrad, tmp_path, {"x": np.full((1, 2, 1, 64), 300, np.float16)}, "--precision", "fp16"
    )
    assert (outputs["y"] == 90000).all()
    assert "mul" in notices
    assert "fp32" in notices


def test_run_finds_an_overflow_that_the_hardware_would_hide(build, tmp_path):
    """On the engine inf - inf is 0, so the output looks sound."""
    stand_in = build / "tests/anegrad-stand-in"
    if not stand_in.exists():
        pytest.skip("this build has no stand-in")
    value = "tensor<fp16, [1, 2, 1, 64]>"
    body = f"{value} a = add(x = x, y = x); {value} b = add(x = a, y = x); {value} y = sub(x = b, y = a);"
    (tmp_path / "model.mil").write_text(
        f"program(1.3) {{ func main<ios18>({value} x) {{ {body} }} -> (y); }}"
    )
    save_file({"x": np.full((1, 2, 1, 64), 40000, np.float32)}, tmp_path / "in")
    files = ["--in", tmp_path / "in", "--out", tmp_path / "out"]
    settings = os.environ | {"ANEGRAD_STANDIN": "hardware_errors", "HOME": str(tmp_path)}
    done = Command(stand_in)("mil", "run", tmp_path, *files, "--device", "ane", env=settings)
    assert "fp32 on the CPU" in done.stderr
    assert (load_file(tmp_path / "out")["y"] == 40000).all()
