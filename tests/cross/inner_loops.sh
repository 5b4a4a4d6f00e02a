#!/usr/bin/env bash
# Checks the code that GCC and Clang make of the GEMM's inner loops, for x86 and Arm.
set -euo pipefail
# shellcheck source=cmake/setup.sh
source "$(dirname "${BASH_SOURCE[0]}")/../../cmake/setup.sh"

if [ "$(uname -m)" != x86_64 ] || ! have apt-get; then say "This check needs x86-64 Debian." && exit 77; fi
need clang: llvm: python3: gcc-aarch64-linux-gnu: libc6-dev-arm64-cross:
export PATH=$PATH:${ANEGRAD_TOOLS:-$ANEGRAD_WORK/conda}/bin
export ZIG_GLOBAL_CACHE_DIR=$ANEGRAD_WORK/zig ZIG_LOCAL_CACHE_DIR=$ANEGRAD_WORK/zig
python3 "$ANEGRAD_ROOT/tests/cross/inner_loops.py"
