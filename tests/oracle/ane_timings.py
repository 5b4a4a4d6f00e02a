"""Published Neural Engine timings as MIL programs, and the fit of the cost model to half of them.

Usage: ane_timings.py timings.tsv. It prints the constants for lib/mil/chip.c and lib/mil/cost.c.

The table is other projects' data, so it is not part of anegrad. docs/ane-speed.md names the projects.
Its columns are id, chip, what, flops, bytes_in, bytes_out, weight_bytes, dispatches, measured_ms, source
and note.
"""

import csv
import math
import re
import statistics
import sys
from dataclasses import dataclass
from pathlib import Path

MIB = 1 << 20
# The ways in which the table gives k, m and the tokens.
SHAPES = (
    r"^ANE (?:1x1 conv|conv|matmul) (\d+)->(\d+), (?:width )?(\d+)",
    r"K=(\d+).* N=(\d+) tokens=(\d+)",
    r"ANE linear (\d+)x(\d+)x(\d+)",
)


@dataclass(frozen=True)
class Row:
    """A program of `depth` layers of an m x k weight on `tokens` columns, each sum cut in `pieces`."""

    name: str
    chip: str
    m: int
    k: int
    tokens: int
    depth: int
    pieces: int
    calls: int
    weight_bits: int
    port_bytes: int
    weight_is_input: bool
    is_conv: bool
    shares_weight: bool
    int8_activations: bool
    host_copies: bool
    ms: float


def parse_row(cells: dict[str, str]) -> Row | None:
    """None for a row that is not one program on the engine, or that the table marks as an outlier."""
    what, depth = cells["what"], 1
    if found := re.search(r"chain of (\d+) 1x1 convs (\d+)->(\d+), (\d+)", what):
        depth, k, m, tokens = map(int, found.groups())
    elif found := next(filter(None, (re.search(pattern, what) for pattern in SHAPES)), None):
        k, m, tokens = map(int, found.groups())
    if not found or "do not fit" in cells["note"]:
        return None
    calls, cut = int(cells["dispatches"]), re.search(r"cut in (\d+) inside", what)
    return Row(
        name=cells["id"],
        chip=cells["chip"].lower().replace(" ", "-"),
        m=m,
        k=k // calls,
        tokens=tokens,
        depth=depth,
        pieces=int(cut[1]) if cut else 1,
        calls=calls,
        weight_bits=8 * int(cells["weight_bytes"]) // (m * k * depth),
        port_bytes=4 if "ports fp32" in what else 2,
        weight_is_input="input" in what,
        is_conv="conv" in what,
        shares_weight="share one matrix" in cells["note"],
        int8_activations="int8 activations" in what,
        host_copies="host copies" in cells["note"],
        ms=float(cells["measured_ms"]),
    )


def read_rows(path: Path) -> tuple[list[Row], list[Row]]:
    """The rows to fit, and the rows held out. Each chip's rows go to the two in turn."""
    with path.open(newline="", encoding="utf-8") as file:
        rows = [row for cells in csv.DictReader(file, delimiter="\t") if (row := parse_row(cells))]
    by_chip = [[row for row in rows if row.chip == chip] for chip in sorted({row.chip for row in rows})]
    return [row for own in by_chip for row in own[::2]], [row for own in by_chip for row in own[1::2]]


def program_text(row: Row) -> str:
    """The MIL of one of the row's calls, with only the arguments that bear on its time."""
    lines: list[str] = []

    def tensor(element: str, *shape: int) -> str:
        return f"tensor<{element}, [{', '.join(map(str, shape))}]>"

    def emit(result: str, call: str, attributes: str = "") -> str:
        lines.append(f"{result} v{len(lines)} = {call}[{attributes}];")
        return f"v{len(lines) - 1}"

    def activation(channels: int, element: str = "fp16") -> str:
        return tensor(element, *((1, channels, 1) if row.is_conv else (1, 1, channels)), row.tokens)

    def weight(element: str, k: int) -> str:
        return tensor(element, *((row.m, k, 1, 1) if row.is_conv else (1, 1, row.m, k)))

    def constant(k: int) -> str:
        stored = weight({16: "fp16", 8: "int8", 4: "int4"}[row.weight_bits], k)
        offset = 64 if row.shares_weight else 64 * (len(lines) + 1)
        blob = f'BLOBFILE(path = string("@model_path/w.bin"), offset = uint64({offset}))'
        data = emit(stored, "const()", f"val = {stored}({blob})")
        if row.weight_bits == 16:
            return data
        return emit(weight("fp16", k), f"constexpr_blockwise_shift_scale(data = {data}, scale = fp16(1))")

    port, k, x = f"fp{8 * row.port_bytes}", row.k // row.pieces, "x"
    if port != "fp16":
        x = emit(activation(row.k), 'cast(x = x, dtype = string("fp16"))')
    for _ in range(row.depth):
        if row.int8_activations:
            x = emit(activation(row.k, "int8"), f"quantize(input = {x}, scale = fp16(1))")
            x = emit(activation(row.k), f"dequantize(input = {x}, scale = fp16(1))")
        total = ""
        for _ in range(row.pieces):
            part = emit(activation(k), f"slice_by_size(x = {x})") if row.pieces > 1 else x
            w = "w" if row.weight_is_input else constant(k)
            call = f"conv(x = {part}, weight = {w})" if row.is_conv else f"matmul(x = {w}, y = {part})"
            y = emit(activation(row.m), call)
            total = emit(activation(row.m), f"add(x = {total}, y = {y})") if total else y
        x = total
    if port != "fp16":
        x = emit(activation(row.m, port), f'cast(x = {x}, dtype = string("fp32"))')
    inputs = ([f"{weight('fp16', row.k)} w"] if row.weight_is_input else []) + [
        f"{activation(row.k, port)} x"
    ]
    body = "\n".join(lines)
    return f"program(1.3) {{\nfunc main<ios18>({', '.join(inputs)}) {{\n{body}\n}} -> ({x});\n}}\n"


# ---- The fit. This is the formula of lib/mil/cost.c, for these programs alone. ----

# Where a chip's constants start, and stay if its rows say nothing. The rates of arithmetic are the peaks
# published for each generation, but the M2's is a guess between its neighbours'.
START = {"call_ms": 0.1, "tflops": 0.0, "gb_per_s": 60.0}
START_TFLOPS = {"m1": 8.0, "m2": 12.0, "m3": 15.0, "m4": 18.0, "m5": 19.0}
# Some rows include the host's copies in and out. That rate is fitted so as not to blame the engine, and
# is no part of the model.
SHARED_START = {"input_gb_per_s": 60.0, "input_conv": 1.0, "notch": 2.0, "int8": 2.0, "copy_gb_per_s": 20.0}
PULL_TO_START = 0.5
VECTOR_SPEEDUP = 4


def predict(row: Row, constants: dict[str, float]) -> float:
    call_ms, tflops, gb_per_s = (constants[f"{row.chip} {name}"] for name in START)
    k, activation_bytes = row.k // row.pieces, 1 if row.int8_activations else 2
    weight_bytes = row.m * k * row.weight_bits / 8
    tile = 2 ** int(math.log2(MIB / (activation_bytes * k)))
    input_rate = 1e6 * min(gb_per_s, constants["input_gb_per_s"])
    reads = math.ceil(row.tokens / tile) if weight_bytes > MIB else 1
    stream = reads * weight_bytes / (input_rate if row.weight_is_input else 1e6 * gb_per_s)
    if weight_bytes % (16 * MIB) == 0 and row.chip[:2] not in ("m1", "m5"):
        stream *= constants["notch"]
    compute = 2 * row.m * k * row.tokens / (tflops * 1e9) / (constants["int8"] if row.int8_activations else 1)
    first = max(compute, stream) * (constants["input_conv"] if row.weight_is_input and row.is_conv else 1)
    later = compute if row.shares_weight and weight_bytes <= MIB else first
    port_bytes = (row.k + row.m) * row.tokens * row.port_bytes
    ports = port_bytes / input_rate + row.host_copies * port_bytes / (constants["copy_gb_per_s"] * 1e6)
    adds = (row.pieces - 1) * row.m * row.tokens * 2 / (VECTOR_SPEEDUP * gb_per_s * 1e6)
    return row.calls * (call_ms + ports + adds + row.pieces * (first + (row.depth - 1) * later))


def fit(rows: list[Row]) -> dict[str, float]:
    """Coordinate descent on the logarithms of the errors, softened so that no one row decides."""
    start = SHARED_START | {f"{row.chip} {name}": value for row in rows for name, value in START.items()}
    start |= {f"{row.chip} tflops": START_TFLOPS[row.chip[:2]] for row in rows}

    def misfit(constants: dict[str, float]) -> float:
        errors = sum(math.hypot(math.log(predict(row, constants) / row.ms), 0.05) for row in rows)
        return errors + PULL_TO_START * sum(math.log(constants[name] / start[name]) ** 2 for name in start)

    best = dict(start)
    for step in (0.4, 0.2, 0.1, 0.05, 0.02, 0.01):
        for _ in range(10):
            for name in start:
                best = min(
                    (best | {name: best[name] * math.exp(move)} for move in (0, step, -step)), key=misfit
                )
    return {name: float(f"{value:.3g}") for name, value in best.items()}


def main() -> None:
    fitted, held_out = read_rows(Path(sys.argv[1]))
    constants = fit(fitted)
    for name, value in constants.items():
        print(f"{name:20} {value}")
    for label, rows in (("fitted", fitted), ("held-out", held_out)):
        errors = [abs(predict(row, constants | {"copy_gb_per_s": math.inf}) / row.ms - 1) for row in rows]
        print(
            f"{len(rows)} {label} rows: median error {statistics.median(errors):.1%}, worst {max(errors):.0%}"
        )


if __name__ == "__main__":
    main()
