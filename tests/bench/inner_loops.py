"""Prints llvm-mca's estimate for the inner loop of each GEMM tile, on processors that need not be here.

Usage: python tests/bench/inner_loops.py [ISA...]

It needs llvm-mca, gcc and aarch64-linux-gnu-gcc. "Spills" counts the loop's vector stores to the stack.
LLVM's models are coarse, so this finds a bad loop, and does not predict a speed.
"""

import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
AVX512 = "-mfma -mf16c -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512bf16 -mavx512vnni"
X86, ARM = "-mtriple=x86_64", "-mtriple=aarch64 -mattr=+dotprod,+bf16"
# The compiler, and the processor that llvm-mca models.
ISAS = {
    "avx2": ("gcc -mavx2 -mfma -mf16c", f"{X86} -mcpu=znver3"),
    "avx512bf16": (f"gcc {AVX512}", f"{X86} -mcpu=cooperlake"),
    "neonbf16": (
        "aarch64-linux-gnu-gcc -fno-schedule-insns -march=armv8.2-a+dotprod+bf16",
        f"{ARM} -mcpu=neoverse-n2",
    ),
}
PRODUCT = re.compile(r"\t(vfmadd|vpmadd|vpdpbusd|vdpbf16|fmla|sdot|bfdot)")
SPILL = re.compile(r"\tvmov\w+\t%[xyz]mm\d+, .*\(%r[sb]p\)|\tst[rp]\tq.*\[sp")
ITERATIONS = 100


def run(command: str, *words: str, text: str | None = None) -> str:
    done = subprocess.run([*command.split(), *words], input=text, capture_output=True, text=True, check=True)
    return done.stdout


def loops(body: list[str]) -> Iterator[list[str]]:
    """Each stretch from a label to a jump back to it that has no other such stretch of products inside."""
    labels, last_end = {}, -1
    for end, line in enumerate(body):
        if line.endswith(":"):
            labels[line[:-1]] = end
        start = labels.get(line.split()[-1], -1)
        if start > last_end and any(map(PRODUCT.match, body[start:end])):
            last_end = end
            yield [line for line in body[start:end] if re.match(r"\t[a-z]", line) and ".L" not in line]


def main() -> None:
    print("| Set | Tile | Instructions | Products | Spills | Cycles |\n" + "|---" * 6 + "|")
    for isa in sys.argv[1:] or ISAS:
        compiler, processor = ISAS[isa]
        flags = [
            "-std=c11",
            "-D_GNU_SOURCE",
            "-O2",
            "-ffp-contract=off",
            f"-I{ROOT}/include",
            f"-I{ROOT}/lib",
        ]
        assembly = run(compiler, *flags, "-S", "-o", "-", f"{ROOT}/lib/cpu/isa/{isa}.c")
        for name, body in re.findall(r"^(gemm_\w+)_tile:\n(.*?)\.cfi_endproc", assembly, re.M | re.S):
            candidates = loops([line for line in body.splitlines() if line.strip()])
            loop = max(candidates, key=lambda lines: (sum(map(bool, map(PRODUCT.match, lines))), -len(lines)))
            report = run(f"llvm-mca {processor} -iterations={ITERATIONS}", text="\n".join(loop))
            cycles = int(re.findall(r"Total Cycles: +(\d+)", report)[0]) / ITERATIONS
            n_products, n_spills = (sum(map(bool, map(kind.match, loop))) for kind in (PRODUCT, SPILL))
            print(f"| {isa} | {name} | {len(loop)} | {n_products} | {n_spills} | {cycles:.1f} |", flush=True)


if __name__ == "__main__":
    main()
