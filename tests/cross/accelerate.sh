#!/usr/bin/env bash
# Sends large matmuls to the BLAS as a Mac does, with OpenBLAS in Accelerate's place, and checks the results.
set -euo pipefail
# shellcheck source=tests/cross/relink.bash
source "$(dirname "${BASH_SOURCE[0]}")/relink.bash"

if [ "$(uname)" != Linux ]; then say "This check needs Linux." && exit 77; fi
folder=$ANEGRAD_BUILD-accelerate
mkdir -p "$folder/Accelerate"
cp -p "$ANEGRAD_ROOT/tests/cross/Accelerate.h" "$folder/Accelerate"
for file in cpu/lower_matmul.c cpu/matmul_blas.c; do recompile "$folder" "$file" -DAG__USE_ACCELERATE "-I$folder"; done
relink "$folder"
ANEGRAD_AS_ACCELERATE=1 quietly "$folder/test_matmul"
quietly "$folder/test_conformance"
say "The results are right with the BLAS in Accelerate's place."
