#!/usr/bin/env bash
# Compiles and links the library and the command for arm64 macOS, with and without the Neural Engine.
# Nothing is run. The other libraries are stubs that export what this machine's builds of them export.
set -euo pipefail
# shellcheck source=cmake/setup.sh
source "$(dirname "${BASH_SOURCE[0]}")/../../cmake/setup.sh"

export PATH=$PATH:${ANEGRAD_TOOLS:-$ANEGRAD_WORK/conda}/bin
if [ "$(uname)" != Linux ] || ! have zig; then say "This check needs Linux and zig." && exit 77; fi
export ZIG_GLOBAL_CACHE_DIR=$ANEGRAD_WORK/zig ZIG_LOCAL_CACHE_DIR=$ANEGRAD_WORK/zig
prefix=$ANEGRAD_WORK/macos
folder=$ANEGRAD_BUILD-macos

# native NAME: where the native build found a dependency.
native() { sed -n "s/^ANEGRAD_$1:[A-Z]*=//p" "$ANEGRAD_BUILD/CMakeCache.txt"; }

# stub FILE NATIVE-LIBRARY PATTERN
stub() {
    local name=${1##*/}
    mkdir -p "$(dirname "$1")"
    cat >"$1" <<END
--- !tapi-tbd
tbd-version: 4
targets: [ arm64-macos ]
install-name: '/stub/${name%.tbd}'
exports:
  - targets: [ arm64-macos ]
    symbols: [ $(nm -D --defined-only "$2" | awk -v wanted="$3" '$3 ~ wanted { sub(/@.*/, "", $3); print "_" $3 }' | paste -sd,) ]
...
END
}

[ -f "$ANEGRAD_BUILD/CMakeCache.txt" ] || quietly cmake -S "$ANEGRAD_ROOT" -B "$ANEGRAD_BUILD" -G Ninja
mkdir -p "$prefix/usr/include"
cp -pr "$(native CJSON_INCLUDE_DIR)/cjson" "$(native PCRE2_INCLUDE_DIR)/pcre2.h" \
    "$(native UTF8PROC_INCLUDE_DIR)/utf8proc.h" "$(native CSV_INCLUDE_DIR)/csv.h" "$prefix/usr/include"
stub "$prefix/usr/lib/libcjson.tbd" "$(native CJSON_LIBRARY)" '^cJSON_'
stub "$prefix/usr/lib/libpcre2-8.tbd" "$(native PCRE2_LIBRARY)" '^pcre2_'
stub "$prefix/usr/lib/libutf8proc.tbd" "$(native UTF8PROC_LIBRARY)" '^utf8proc_'
stub "$prefix/usr/lib/libcsv.tbd" "$(native CSV_LIBRARY)" '^csv_'
stub "$prefix/usr/lib/libz.tbd" "$(native ZLIB_LIBRARY)" '^gz'
stub "$prefix/usr/lib/libiconv.tbd" "$(cc -print-file-name=libc.so.6)" '^iconv'
stub "$prefix/frameworks/Accelerate.framework/Accelerate.tbd" "$(native CBLAS_LIBRARY)" '^cblas_sgemm$'
mkdir -p "$prefix/usr/include/Accelerate"
cp -p "$ANEGRAD_ROOT/tests/cross/Accelerate.h" "$prefix/usr/include/Accelerate"

# link_for_macos ON|OFF: prints the private names that the command then holds.
link_for_macos() {
    LDFLAGS="-F'$prefix/frameworks' -L'$prefix/usr/lib'" build "$folder" all --toolchain "$ANEGRAD_ROOT/cmake/macos-arm64-zig.cmake" \
        "-DCMAKE_FIND_ROOT_PATH=$prefix" "-DANEGRAD_ANE=$1" -DANEGRAD_BUILD_TESTS=OFF -DBUILD_SHARED_LIBS=OFF \
        -DCMAKE_BUILD_TYPE=Debug "-DCMAKE_C_FLAGS_DEBUG=-O0 -g0 -fno-sanitize=undefined" || return
    # The magic number of 64-bit Mach-O, then the processor type of arm64.
    [ "$(od -An -tx1 -N8 "$folder/anegrad" | tr -d ' ')" = cffaedfe0c000001 ] || return
    grep -aoE '_ANE[A-Z][a-z]+|kANEF|PrivateFrameworks|IOReport' "$folder/anegrad" | sort -u || true
}

with=$(link_for_macos ON)
without=$(link_for_macos OFF)
grep -qx _ANEClient <<<"$with" || { say "The Neural Engine's code is missing from the macOS build." && exit 1; }
[ -z "$without" ] || { say "ANEGRAD_ANE=OFF leaves private names in: $without" && exit 1; }
say "Linked for arm64 macOS, with and without the private interface."
