#!/usr/bin/env bash
# Uses anegrad as others would: from the archive, and as a part of their builds. All of it happens outside
# the checkout, in a path with a space. `tests/run.sh package` builds first, then runs this.
#
# Usage: tests/api/package.sh [CHECK...]
set -euo pipefail
# shellcheck source=cmake/setup.sh
source "$(dirname "${BASH_SOURCE[0]}")/../../cmake/setup.sh"

api=$ANEGRAD_ROOT/tests/api
scratch=$(mktemp -d "${TMPDIR:-/tmp}/anegrad package.XXXXXX")
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
if have ninja; then export CMAKE_GENERATOR=Ninja; fi
unset CMAKE_BUILD_TYPE
if [ -d "$ANEGRAD_BUILD/lib/mpi" ]; then with_mpi=ON; else with_mpi=OFF; fi

fail() { say "$*" && exit 1; }

# build_project SOURCE FOLDER [CMAKE OPTION...]
build_project() {
    quietly cmake -S "$1" -B "$2" "${@:3}"
    quietly cmake --build "$2" --parallel "$JOBS"
}

# consume FOLDER WAY FROM [CMAKE OPTION...]
consume() {
    build_project "$api/consumer" "$1" "-DWAY=$2" "-DFROM=$3" "-DWITH_MPI=$with_mpi" "${@:4}"
    "$1/train"
    [ "$with_mpi" = OFF ] || "$1/ranks"
}

# Once by find_package and once by pkg-config. PREFIX is not where the package was first installed.
consume_installed() {
    local prefix=$1 folder flags
    consume "$prefix-found" find "$prefix"
    folder=$(dirname "$(find "$prefix" -name pkgconfig)")
    # shellcheck disable=SC2162 # pkg-config puts a backslash before a space
    read -a flags < <(PKG_CONFIG_PATH=$folder/pkgconfig pkg-config --cflags --libs anegrad)
    c++ -std=c++11 "$api/consumer/train.cpp" "${flags[@]}" "-Wl,-rpath,$folder" -o "$prefix-by-pkg-config"
    "$prefix-by-pkg-config"
}

# symbols NM-OPTION... LIBRARY: the global ones that it defines.
symbols() {
    nm -gP "$@" | awk '$2 ~ /^[A-TV-Z]$/ { sub(/^_ag/, "ag", $1); print $1 }' | LC_ALL=C sort -u
}

shared_symbols() {
    if [ "$(uname)" = Darwin ]; then symbols shared/lib*/"$1.dylib"; else symbols -D shared/lib*/"$1.so"; fi
}

unpack_archive() {
    [ ! -d unpacked ] || return 0
    quietly cpack --config "$ANEGRAD_BUILD/CPackConfig.cmake" -B "$scratch/packed"
    mkdir unpacked
    tar -xzf packed/anegrad-*.tar.gz -C unpacked --strip-components=1
    rm -r packed
}

# ---- The checks ----

check_archive() {
    unpack_archive
    ! grep -rlE 'standin_|\(stand-in\)' unpacked/bin unpacked/lib* || fail "The archive holds the stand-in."
    ! grep -rlIF "$ANEGRAD_ROOT" unpacked/lib* || fail "The package points into the checkout."
    cat unpacked/include/anegrad/*.h >text.txt
    unpacked/bin/anegrad train --config unpacked/share/anegrad/configs/tiny.json --data text.txt --seq 64 \
        --batch 12 --steps 60 --warmup 10 --out model --json >result.json
    grep -E '"val_loss": ?[0-3]\.' result.json || fail "A blind guess scores 5.5, and this is $(<result.json)"
    unpacked/bin/anegrad eval --model model --data text.txt --seq 64
    unpacked/bin/anegrad generate --model model --prompt '/* ' --max-tokens 20 >/dev/null
}

# -Wpadded, since a later field could hide in a struct's padding.
check_headers() {
    local header strict=(-Wall -Wextra -Wpedantic -Wpadded -Werror -fsyntax-only -Iunpacked/include) mpi
    unpack_archive
    mpi=$(sed -n 's/^MPI_C_HEADER_DIR:PATH=//p' "$ANEGRAD_BUILD/CMakeCache.txt")
    strict+=(-isystem "${mpi:-.}" -DOMPI_SKIP_MPICXX -DMPICH_SKIP_MPICXX)
    for header in unpacked/include/anegrad/*.h; do
        printf '#include <anegrad/%s>\n' "${header##*/}" "${header##*/}" >twice.txt
        cc -std=c11 -Wstrict-prototypes "${strict[@]}" -x c twice.txt
        c++ -std=c++11 -Wold-style-cast "${strict[@]}" -x c++ twice.txt
        ! grep -q '^AG_API' "$header" || grep -qF 'extern "C"' "$header" || fail "$header lacks extern \"C\"."
    done
}

check_find() {
    unpack_archive
    consume_installed "$scratch/unpacked"
}

check_examples() {
    local name
    unpack_archive
    for name in embed custom_kernel; do
        cp -R "$ANEGRAD_ROOT/examples/$name" "$name"
        build_project "$name" "$name/build" "-DCMAKE_PREFIX_PATH=$scratch/unpacked" \
            "-DCMAKE_C_FLAGS=-Wall -Wextra -Werror"
        "$name/build/$name" | tee "$name.txt"
    done
    grep -q 'cancelled' embed.txt
    grep -q 'up   counts 20 21 22 23 24 25 26 27' embed.txt
    grep -q 'down counts 20 19 18 17 16 15 14 13' embed.txt
}

# A plug-in is built from the installed prefix, by the CMake helper and by the compiler alone.
check_plugin() {
    local anegrad=unpacked/bin/anegrad example=unpacked/share/anegrad/plugin
    unpack_archive
    build_project "$example" plugin "-DCMAKE_PREFIX_PATH=$scratch/unpacked" "-DCMAKE_C_FLAGS=-Wall -Wextra -Werror"
    $anegrad kernels --check --plugin plugin/bottleneck.so | grep -c '^bottleneck'
    [ "$(uname)" = Linux ] || return 0
    cc -shared -fPIC -I unpacked/include "$example/bottleneck.c" -o by-hand.so
    $anegrad kernels --plugin by-hand.so | grep bottleneck_forward

    # A plug-in may call any public function, whether or not the command does.
    grep -ohE --exclude=mpi.h '^AG_API[^(]*' unpacked/include/anegrad/*.h | grep -oE 'ag_[a-z0-9_]+$' >public.txt
    symbols -D $anegrad >in-command.txt
    ls unpacked/lib*/libanegrad.so &>/dev/null || ! grep -vxFf in-command.txt public.txt ||
        fail "The command does not export these."
}

copy_sources() {
    mkdir "$1"
    cp -R "$ANEGRAD_ROOT"/{CMakeLists.txt,LICENSE,cmake,include,kernels,lib} "$1"
}

check_subdirectory() {
    copy_sources vendored
    with_mpi=OFF consume by-subdirectory subdirectory "$scratch/vendored" -DCMAKE_C_FLAGS=-ffast-math
    quietly cmake --install by-subdirectory --prefix "$scratch/parent"
    [ ! -e parent ] || fail "Installing the parent installs anegrad too."
    ! symbols by-subdirectory/anegrad/lib/libanegrad.a | grep -v '^ag_' || fail "These names lack ag_."
}

# This build is the shared one, and is installed as well.
check_fetch() {
    local git=(git -C remote -c user.name=test -c user.email=test@example.invalid -c commit.gpgsign=false)
    copy_sources remote
    quietly "${git[@]}" init
    quietly "${git[@]}" add .
    quietly "${git[@]}" commit --no-verify -m "The working tree"
    quietly "${git[@]}" branch tested
    consume by-fetch fetch "file://${scratch// /%20}/remote" -DBUILD_SHARED_LIBS=ON -DANEGRAD_INSTALL=ON \
        "-DANEGRAD_MPI=$with_mpi"
    quietly cmake --install by-fetch --prefix "$scratch/first"
    rm -rf by-fetch
    mv first shared
    consume_installed "$scratch/shared"

    shared_symbols libanegrad >exported.txt
    [ "$with_mpi" = OFF ] || shared_symbols libanegrad_mpi | diff - <(printf 'ag_mpi_%s\n' create destroy exchange)
    ! grep -q MPI_ shared/lib*/libanegrad.* || fail "The core library uses MPI."
    grep -ohE --exclude=mpi.h '^AG_API[^(]*' shared/include/anegrad/*.h | grep -oE 'ag_[a-z0-9_]+$' |
        LC_ALL=C sort >declared.txt
    diff declared.txt exported.txt || fail "The library's exports (>) are not its headers' functions (<)."
    ! grep -vxFf exported.txt "$api/exports.txt" || fail "These were released, and must stay."
}

[ $# -gt 0 ] || set -- archive headers find examples plugin subdirectory fetch
for check in "$@"; do
    say "-- $check"
    "check_$check"
done
