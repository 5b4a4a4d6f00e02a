"""Replays MIL text in coremltools' builder, which has no text parser of its own.

It reads one function in the 1.3 spelling, a statement to a line, and shares no code with anegrad.
"""

import ast
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import coremltools as ct
import numpy as np
from coremltools.converters.mil.mil import Builder as mb
from coremltools.converters.mil.mil import Function, types
from coremltools.libmilstoragepython import _BlobStorageReader

TYPE = r"(?:tensor<(\w+), \[([\d, ]*)\]>|(\w+))"
ELEMENTS = {"fp16": np.float16, "fp32": np.float32, "int32": np.int32, "int8": np.int8, "bool": np.bool_}


@dataclass
class Variable:
    element: str
    shape: tuple[int, ...]
    name: str


def declared(text: str) -> list[Variable]:
    """coremltools has no tensor_buffer, so one counts as the tensor that it holds."""
    text = re.sub(r"tensor_buffer<(\w+), shape=(\[[\d, ]*\])[^>]*>", r"tensor<\1, \2>", text)
    return [
        Variable(element or scalar, tuple(int(n) for n in re.findall(r"\d+", extents)), name)
        for element, extents, scalar, name in re.findall(TYPE + r" (\w+)", text)
    ]


class Program:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        lines = [line.strip() for line in (folder / "model.mil").read_text().splitlines()]
        first = next(i for i, line in enumerate(lines) if line.startswith("func main<ios18>("))
        self.inputs = declared(lines[first].partition("(")[2])
        self.outputs = re.findall(r"\w+", lines[-2])
        self.statements = lines[first + 1 : -2]

    def ops(self) -> set[str]:
        return {line.partition(" = ")[2].partition("(")[0] for line in self.statements}

    def constant(self, variable: Variable, statement: str) -> Any:
        payload = statement.partition("val = ")[2].partition("(")[2].removesuffix(")];")
        if blob := re.match(
            r'BLOBFILE\(path = string\("@model_path/(.*)"\), offset = uint64\((\d+)\)', payload
        ):
            reader = _BlobStorageReader(str(self.folder / blob[1]))
            if variable.element == "int8":
                return np.array(reader.read_int8_data(int(blob[2])), np.int8).reshape(variable.shape)
            halves = reader.read_fp16_data(int(blob[2]))
            return np.array(halves, np.uint16).view(np.float16).reshape(variable.shape)
        if variable.element == "fp16":
            return np.float16(float.fromhex(payload))
        value = ast.literal_eval(payload.replace("true", "True").replace("false", "False"))
        return np.array(value, ELEMENTS[variable.element]) if variable.shape else value

    def replay(self, values: dict[str, Any], element: str) -> dict[str, Any]:
        """Builds each op, with fp16 taken as `element`, and compares its type with the declared one."""
        for statement in self.statements:
            left, _, call = statement.partition(" = ")
            (variable,) = declared(left)
            op, _, rest = call.partition("(")
            if op == "const":
                value = self.constant(variable, statement)
                values[variable.name] = (
                    value.astype(ELEMENTS[element]) if variable.element == "fp16" else value
                )
                continue
            arguments: dict[str, Any] = {
                key: [values[name] for name in many.split(", ")] if many else values[one]
                for key, many, one in re.findall(
                    r"(\w+) = (?:\(([^)]*)\)|(\w+))", rest.partition(")[name")[0]
                )
            }
            if op.startswith("tensor_buffer_to_tensor"):
                values[variable.name] = arguments["input"]
                continue
            result = getattr(mb, op)(**arguments)
            assert result.shape == variable.shape, statement
            assert (variable.element, types.builtin_to_string(result.dtype)) == ("fp16", element), statement
            if op.endswith(("dequantize", "shift_scale")) and element == "fp32":
                result = mb.const(val=result.op.materialized_val_inference())
            if op == "conv" and element == "fp32":  # coremltools infers no value for conv
                weight = np.asarray(getattr(arguments["weight"], "val", arguments["weight"]))[:, :, 0, 0]
                result = mb.const(val=np.einsum("oi,nihw->nohw", weight, arguments["x"].val))
            values[variable.name] = result
        return {name: values[name] for name in self.outputs}

    def check_types(self) -> None:
        ports = {
            port.name: mb.placeholder(port.shape, types.string_to_builtin(port.element))
            for port in self.inputs
        }
        with Function(ports, opset_version=ct.target.iOS18) as function:
            self.replay(dict(function.inputs), "fp16")

    def evaluate(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """In fp32: coremltools would add up fp16 values in fp16."""
        with Function({}, opset_version=ct.target.iOS18):
            values = {
                name: mb.const(val=value if value.dtype == np.int8 else value.astype(np.float32))
                for name, value in inputs.items()
            }
            return {name: result.val for name, result in self.replay(values, "fp32").items()}


def evaluate_op(op: str, arguments: dict[str, Any]) -> list[Any]:
    with Function({}, opset_version=ct.target.iOS18):
        results = getattr(mb, op)(**arguments)
    if op.startswith("constexpr_") or op == "dequantize":
        return [results.op.materialized_val_inference()]
    return [
        np.asarray(result.val) for result in (results if isinstance(results, list | tuple) else [results])
    ]
