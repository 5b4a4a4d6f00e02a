#!/usr/bin/env bash
# Checks the results of the AVX-512 loops on a processor that has only AVX2. SIMDe stands in for the instructions.
set -euo pipefail
# shellcheck source=tests/cross/relink.bash
source "$(dirname "${BASH_SOURCE[0]}")/relink.bash"

if [ "$(uname)" != Linux ] || ! grep -qw avx2 /proc/cpuinfo; then say "This check needs Linux and AVX2." && exit 77; fi
if grep -qw avx512_bf16 /proc/cpuinfo; then say "This processor runs the real instructions in every test." && exit 77; fi
need libsimde-dev:
folder=$ANEGRAD_BUILD-avx512
flags=(-mavx2 -mfma -mf16c -Wno-psabi -include "$ANEGRAD_ROOT/tests/cross/avx512_by_simde.h")
recompile "$folder" cpu/isa/avx512.c "${flags[@]}"
recompile "$folder" cpu/isa/avx512bf16.c "${flags[@]}" -DWITH_BF16
recompile "$folder" cpu/isa/present.c '-D__builtin_cpu_supports(name)=1'
relink "$folder"
for test in matmul conformance; do
    output=$("$folder/test_$test" 2>&1) || { say "$output" && exit 1; }
    grep -q 'here is avx512bf16' <<<"$output" || { say "The tests passed, but not on AVX-512: $output" && exit 1; }
done
say "The results are right on AVX-512, by SIMDe."
