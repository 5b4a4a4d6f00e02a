#!/usr/bin/env bash
# Builds for arm64 Linux, and runs the conformance suite and the matmuls under qemu, on each NEON path.
set -euo pipefail
# shellcheck source=cmake/setup.sh
source "$(dirname "${BASH_SOURCE[0]}")/../../cmake/setup.sh"

if [ "$(uname -m)" != x86_64 ] || ! have apt-get; then say "This check needs x86-64 Debian." && exit 77; fi
need gcc-aarch64-linux-gnu: libc6-dev-arm64-cross: qemu-user:
prefix=$ANEGRAD_WORK/arm64
libraries=$prefix/usr/lib/aarch64-linux-gnu
folder=$ANEGRAD_BUILD-arm64

# The packages are unpacked, since installing a second architecture can upgrade the system's libc.
unpack_arm64_packages() {
    local package names=(libcjson1 libcjson-dev libcmocka0 libcmocka-dev libpcre2-8-0 libpcre2-dev libutf8proc-dev
        libcsv3 libcsv-dev zlib1g zlib1g-dev libopenblas0-pthread libopenblas-pthread-dev libgfortran5)
    local private=(-o "Dir::State::Lists=$prefix/apt/lists" -o "Dir::Cache=$prefix/apt" -o Debug::NoLocking=1
        -o APT::Architectures::=amd64 -o APT::Architectures::=arm64)
    say "Unpacking arm64 libraries into $prefix"
    mkdir -p "$prefix/apt/lists/partial" "$prefix/apt/archives/partial"
    cd "$prefix/apt"
    quietly apt-get "${private[@]}" update
    names+=("$(apt-cache "${private[@]}" depends libutf8proc-dev | grep -om1 'libutf8proc[0-9][0-9]*')")
    quietly apt-get "${private[@]}" download "${names[@]/%/:arm64}"
    for package in *.deb; do dpkg -x "$package" "$prefix"; done
    # Debian 12 keeps zlib in /lib, behind an absolute link.
    ln -sf "$(find "$prefix" -name 'libz.so.1.*')" "$libraries/libz.so"
    [ -e "$libraries/libz.so.1" ] || ln -s libz.so "$libraries/libz.so.1"
    cp -a "$libraries"/openblas-pthread/libopenblas* "$libraries"
    cp "$prefix"/usr/include/aarch64-linux-gnu/openblas-pthread/*.h "$prefix/usr/include"
    cd "$prefix" && rm -rf apt && touch complete
}

if [ ! -f "$prefix/complete" ] || [ ! -f "$prefix/usr/include/csv.h" ]; then unpack_arm64_packages; fi
LDFLAGS="'-Wl,--disable-new-dtags,-rpath,$libraries,-rpath-link,$libraries'" build "$folder" test_conformance \
    --toolchain "$ANEGRAD_ROOT/cmake/linux-arm64-qemu.cmake" "-DCMAKE_FIND_ROOT_PATH=$prefix" \
    -DCMAKE_BUILD_TYPE=Debug -DCMAKE_C_FLAGS_DEBUG=-O1
quietly cmake --build "$folder" --target test_matmul
output=$(ctest --test-dir "$folder" --tests-regex '^(conformance|matmul)$' --parallel "$JOBS" --no-tests=error --verbose) ||
    { say "$output" && exit 1; }
grep -q 'here is neonbf16' <<<"$output" || { say "The suite passed, but not on every NEON path: $output" && exit 1; }
say "The conformance suite passes on NEON."
