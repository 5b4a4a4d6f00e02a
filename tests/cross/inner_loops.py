"""Checks that each compiler keeps the sums of each GEMM tile in registers, and prints llvm-mca's estimate.

Usage: python3 tests/cross/inner_loops.py [ISA...]

Wrong code for these loops still gives right numbers, at a third of the speed. The processors need not be
here. "Spills" counts vector loads and stores on the stack, and "Cycles" is for one product. LLVM's models are
coarse, so this finds a bad loop, and does not predict a speed.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
AVX2 = "-mavx2 -mfma -mf16c"
AVX512 = f"{AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512bf16 -mavx512vnni"
NEON = "-march=armv8.2-a+dotprod+bf16"
# The processor that llvm-mca models, and the compilers. zig's is a newer Clang, as a Mac has.
ISAS = {
    "avx2": ("-mtriple=x86_64 -mcpu=znver3", [f"gcc {AVX2}", f"clang {AVX2}"]),
    "avx512bf16": ("-mtriple=x86_64 -mcpu=cooperlake", [f"gcc {AVX512}", f"clang {AVX512}"]),
    "neonbf16": (
        "-mtriple=aarch64 -mattr=+dotprod,+bf16 -mcpu=neoverse-n2",
        [
            f"aarch64-linux-gnu-gcc -fno-schedule-insns {NEON}",
            f"clang --target=aarch64-linux-gnu {NEON}",
            "zig cc -target aarch64-linux-gnu -mcpu=apple_m2 -g0",
        ],
    ),
}
FLAGS = ["-std=c11", "-D_GNU_SOURCE", "-O2", "-ffp-contract=off", f"-I{ROOT}/include", f"-I{ROOT}/lib"]
TILE = re.compile(r"^(gemm_\w+_tile|strips_\w+_multiply):(.*?)^\t\.size", re.M | re.S)
PRODUCT = re.compile(r"\t(vfmadd|vpmadd|vpdpbusd|vdpbf16|fmla|sdot|bfdot)")
SPILL = re.compile(r"\tv(?!broadcast).*\(%r[sb]p\)|\t(st|ld)u?[rp]\tq.*\[(sp|x29)")
# For one product. An integer tile also scales its sums, and x86 adds them apart.
MOST_INSTRUCTIONS = {"floats": 2.2, "integers": 4.0}
ITERATIONS = 100


def run(command: str, *words: str, text: str | None = None) -> str:
    done = subprocess.run([*command.split(), *words], input=text, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stderr}")
    return done.stdout


def assemble(isa: str, compiler: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        run(compiler, *FLAGS, "-S", "-o", f"{folder}/loops.s", f"{ROOT}/lib/cpu/isa/{isa}.c")
        return Path(folder, "loops.s").read_text()


def count(kind: re.Pattern[str], lines: list[str]) -> int:
    return sum(bool(kind.match(line)) for line in lines)


def loops(body: str) -> Iterator[list[str]]:
    """Each stretch from a label to a jump back to it that has no other such stretch of products inside."""
    lines = [
        bare for line in body.splitlines() if (bare := re.sub(r"\s*(#\s|#$|//|#APP|#NO_APP).*", "", line))
    ]
    labels, last_end = {}, -1
    for end, line in enumerate(lines):
        if line.endswith(":"):
            labels[line[:-1]] = end
        start = labels.get(line.split()[-1], -1)
        if start > last_end and count(PRODUCT, lines[start:end]):
            last_end = end
            yield [line for line in lines[start:end] if re.match(r"\t[a-z]", line) and ".L" not in line]


def examine(isa: str, compiler: str) -> list[str]:
    """The table's rows for one compiler."""
    name = compiler.split()[0]
    if not shutil.which(name):
        return [f"| {isa} | {name} | | | | | | skipped |"]
    rows = []
    for tile, body in TILE.findall(assemble(isa, compiler)):
        loop = max(loops(body), key=lambda lines: (count(PRODUCT, lines), len(lines)))
        report = run(f"llvm-mca {ISAS[isa][0]} -iterations={ITERATIONS}", text="\n".join(loop))
        n_products, n_spills = count(PRODUCT, loop), count(SPILL, loop)
        cycles = int(re.findall(r"Total Cycles: +(\d+)", report)[0]) / ITERATIONS / n_products
        kind = "integers" if re.search("bytes|shorts", tile) else "floats"
        is_good = len(loop) <= MOST_INSTRUCTIONS[kind] * n_products and (kind == "integers" or not n_spills)
        figures = f"{len(loop)} | {n_products} | {n_spills} | {cycles:.2f}"
        rows.append(f"| {isa} | {name} | {tile} | {figures} | {'good' if is_good else 'BAD'} |")
    return rows or [f"| {isa} | {name} | none found | | | | | BAD |"]


def main() -> None:
    jobs = [(isa, compiler) for isa in sys.argv[1:] or ISAS for compiler in ISAS[isa][1]]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        rows = [row for part in pool.map(lambda job: examine(*job), jobs) for row in part]
    print("| Set | Compiler | Tile | Instructions | Products | Spills | Cycles | |\n" + "|---" * 8 + "|")
    print("\n".join(rows))
    sys.exit(any("BAD" in row for row in rows))


if __name__ == "__main__":
    main()
