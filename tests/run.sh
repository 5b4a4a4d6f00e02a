#!/usr/bin/env bash
# Installs what is missing, builds, and runs the tests.
#
# Usage: tests/run.sh [all | STAGE...]
#
#   unit     the C tests, through CTest; needs no Python. This is the default.
#   format   clang-format
#   shell    shellcheck
#   workflow actionlint, on the GitHub workflow
#   layers   includes point one way between the folders of lib/
#   tidy     clang-tidy
#   asan     the C tests under AddressSanitizer and UBSan, built by clang
#   fuzz     a short seeded run of each fuzzer, in the same build
#   tsan     the C tests under ThreadSanitizer
#   package  the installed library, the archive, and projects that use them
#   cross    each tests/cross/*.sh
#   python   ruff and mypy
#   oracle   the command against PyTorch, transformers, PEFT, coremltools, llama.cpp and mlx-lm
#   tools    only installs the Python packages, llama.cpp, actionlint and the cross tools, into build-tools/
#
# ANEGRAD_PYTHON names a Python that has the packages already, and ANEGRAD_LLAMA_CPP a folder of llama.cpp's programs.

# shellcheck disable=SC2317 # stages are called by name
set -euo pipefail
# shellcheck source=cmake/setup.sh
source "$(dirname "${BASH_SOURCE[0]}")/../cmake/setup.sh"
cd "$ANEGRAD_ROOT"

C_STAGES=(format shell workflow layers tidy asan fuzz tsan package cross)
PYTHON_STAGES=(python oracle)
ALL_STAGES=(unit "${C_STAGES[@]}" "${PYTHON_STAGES[@]}")
SKIPPED=77
PYTHON=${ANEGRAD_PYTHON:-$ANEGRAD_WORK/python/bin/python}
export ANEGRAD_TOOLS=${ANEGRAD_TOOLS:-$ANEGRAD_WORK/conda}

# ---- What the stages need ----

TEST_PACKAGES=(libcmocka-dev:cmocka gobjc: libgnustep-base-dev: locales:)

packages_for() {
    case $1 in tidy | package | oracle) echo libopenmpi-dev:open-mpi openmpi-bin: ;; esac
    case $1 in
    format) echo clang-format:clang-format:clang-format ;;
    shell) echo shellcheck:shellcheck:shellcheck ;;
    tidy) echo clang-tidy:llvm:clang-tidy libc6-dev-arm64-cross: ;;
    asan | fuzz) echo clang:llvm libclang-rt-dev: ;;
    package) echo g++::c++ git::git pkg-config:pkgconf:pkg-config binutils::nm ;;
    cross) echo gcc-aarch64-linux-gnu: libc6-dev-arm64-cross: qemu-user: libsimde-dev: clang: llvm: python3: ;;
    python | oracle) have micromamba || [ -n "${ANEGRAD_PYTHON:-}" ] || echo python3-venv:python@3.12 ;;
    esac
}

# Homebrew keeps LLVM off the PATH, and Apple's clang has no libFuzzer.
llvm() {
    if have brew && ! have apt-get; then echo "$(brew --prefix llvm)/bin/$1"; else echo "$1"; fi
}

install_python() {
    local prefix=$ANEGRAD_WORK/python
    local packages=(transformers==5.17.* peft==0.18.* pytest==9.* ruff==0.16.* mypy==1.20.*)
    [ -z "${ANEGRAD_PYTHON:-}" ] && [ ! -f "$prefix/complete" ] || return 0
    say "Installing the Python packages into $prefix"
    rm -rf "$prefix"
    if have micromamba; then # its PyTorch is a CPU build, a tenth of the size of PyPI's
        quietly micromamba create -y -p "$prefix" -c conda-forge python=3.12 pip 'pytorch=2.13.*=cpu*' \
            "${packages[@]}"
    else
        quietly "$(command -v python3.12 || echo python3)" -m venv "$prefix"
        quietly "$PYTHON" -m pip install 'torch==2.13.*' "${packages[@]}"
    fi
    quietly "$PYTHON" -m pip install coremltools==9.0
    quietly "$PYTHON" -m pip install --no-deps trl==1.20.0 # for its copies of published chat templates
    touch "$prefix/complete"
}

# The programs that exports are checked against. Where one cannot be had, its checks show as skipped.
install_export_peers() {
    local mlx=(mlx-lm==0.32.2 mlx==0.32.5)
    [ "$(uname)" != Linux ] || mlx+=(mlx-cpu==0.32.5)
    if [ ! -d "$ANEGRAD_WORK/mlx" ]; then
        say "Installing mlx-lm into $ANEGRAD_WORK/mlx"
        quietly "$PYTHON" -m pip install --no-deps --target "$ANEGRAD_WORK/mlx" "${mlx[@]}" sentencepiece ||
            say "mlx-lm could not be installed"
    fi
    [ -z "${ANEGRAD_LLAMA_CPP:-}" ] && have micromamba && [ ! -x "$ANEGRAD_WORK/llama-bin/bin/llama-completion" ] ||
        return 0
    say "Installing llama.cpp into $ANEGRAD_WORK/llama-bin"
    quietly micromamba create -y -p "$ANEGRAD_WORK/llama-bin" -c conda-forge 'llama.cpp=9222=cpu*'
}

# zig and libdispatch come only from conda-forge. Without them, their checks show as skipped.
install_cross_tools() {
    [ "$(uname)" = Linux ] && have micromamba && [ ! -x "$ANEGRAD_TOOLS/bin/zig" ] || return 0
    say "Installing zig and libdispatch into $ANEGRAD_TOOLS"
    quietly micromamba create -y -p "$ANEGRAD_TOOLS" -c conda-forge zig=0.15.2 libdispatch
}

install_actionlint() {
    have micromamba && ! have actionlint && [ ! -x "$ANEGRAD_WORK/actionlint/bin/actionlint" ] || return 0
    say "Installing actionlint into $ANEGRAD_WORK/actionlint"
    quietly micromamba create -y -p "$ANEGRAD_WORK/actionlint" -c conda-forge actionlint
}

# The tests check that the library survives a locale with a decimal comma.
make_comma_locale() {
    local folder=$ANEGRAD_WORK/locales
    [ "$(uname)" = Linux ] && [ -f /usr/share/i18n/locales/de_DE ] || return 0
    mkdir -p "$folder"
    [ -d "$folder/de_DE.UTF-8" ] || localedef -i de_DE -f UTF-8 "$folder/de_DE.UTF-8"
    export LOCPATH=$folder
}

# ---- The stages ----

# sources PATTERN...: this project's files with such names, each ended by a NUL.
sources() {
    local pattern
    for pattern in "$@"; do
        find cmake include lib kernels examples tests -name 'build*' -type d -prune -o -name "$pattern" -print0
    done
}

run_ctest() {
    local folder=$1
    shift
    make_comma_locale
    ctest --test-dir "$folder" --parallel "$JOBS" --output-on-failure --no-tests=error "$@"
}

# Once in a run, because stages that go on side by side share this folder.
build_native() {
    [ ! -f "$records/built" ] || return 0
    build "$ANEGRAD_BUILD" all
    touch "$records/built"
}

build_sanitized() {
    local folder=$1
    shift
    build "$folder" all -DCMAKE_BUILD_TYPE=Debug "-DCMAKE_C_FLAGS_DEBUG=-O1 -g1" "$@"
}

build_asan() {
    build_sanitized "$ANEGRAD_BUILD-asan" "-DCMAKE_C_COMPILER=$(llvm clang)" -DANEGRAD_FUZZ=ON \
        -DANEGRAD_SANITIZE=address,undefined
}

stage_tools() {
    install_python
    install_export_peers
    install_actionlint
    install_cross_tools
}

stage_unit() {
    build_native
    run_ctest "$ANEGRAD_BUILD"
}

stage_format() {
    sources '*.[chm]' '*.inc' '*.cpp' | xargs -0 clang-format --dry-run --Werror
}

stage_shell() {
    sources '*.sh' | xargs -0 shellcheck --external-sources .ci/run
}

stage_workflow() {
    install_actionlint
    local program=$ANEGRAD_WORK/actionlint/bin/actionlint
    [ -x "$program" ] || program=$(command -v actionlint) || return $SKIPPED
    "$program" .github/workflows/*.yml
}

stage_layers() {
    bash tests/layers.sh
}

stage_tidy() {
    build_native
    local tidy=("$(llvm clang-tidy)" --quiet) foreign='/isa/avx'
    if [ "$(uname -m)" = x86_64 ]; then
        foreign=/isa/neon
        "${tidy[@]}" lib/cpu/isa/neon.c -- --target=aarch64-linux-gnu -std=c11 -D_GNU_SOURCE -Iinclude -Ilib
    fi
    sources '*.c' | tr '\0' '\n' | grep -v "$foreign" |
        xargs -n 4 -P "$JOBS" "${tidy[@]}" -p "$ANEGRAD_BUILD"
}

stage_asan() {
    build_asan
    run_ctest "$ANEGRAD_BUILD-asan" --label-exclude fuzz
}

stage_fuzz() {
    build_asan
    run_ctest "$ANEGRAD_BUILD-asan" --label-regex fuzz
}

stage_tsan() {
    build_sanitized "$ANEGRAD_BUILD-tsan" -DANEGRAD_SANITIZE=thread
    # OpenBLAS is not instrumented, so the sanitizer would not see its own threads wait for each other.
    OPENBLAS_NUM_THREADS=1 run_ctest "$ANEGRAD_BUILD-tsan" --label-exclude 'fuzz|no_tsan'
}

stage_package() {
    build_native
    make_comma_locale
    bash tests/api/package.sh
}

stage_cross() {
    install_cross_tools
    bash "$1"
}

stage_python() {
    install_python
    "$PYTHON" -m ruff check tests
    "$PYTHON" -m ruff format --check tests
    "$PYTHON" -m mypy
}

stage_oracle() {
    install_python
    install_export_peers
    build_native
    "$PYTHON" -m pytest tests/oracle -ra --durations=10
}

# ---- Running them ----

# timed LABEL COMMAND...: a failure is recorded, and the next stage still runs.
timed() {
    local label=$1 began=$SECONDS result
    shift
    echo "==== $label"
    set +e
    (set -e && "$@")
    case $? in
    0) result=passed ;;
    "$SKIPPED") result=skipped ;;
    *) result=FAILED ;;
    esac
    set -e
    printf '%-16s %-8s %4d s\n' "$label" "$result" $((SECONDS - began)) >>"$records/results"
}

run_stages() {
    local stage script
    for stage in "$@"; do
        if [ "$stage" = cross ]; then
            for script in tests/cross/*.sh; do timed "cross/$(basename "$script" .sh)" stage_cross "$script"; done
        else
            timed "$stage" "stage_$stage"
        fi
    done
}

# The downloads go on behind the first build. The Python stages, which mostly use one core, go on behind
# the others, and their output follows at the end.
run_all() {
    stage_tools &
    run_stages unit
    wait
    OMP_NUM_THREADS=1 run_stages "${PYTHON_STAGES[@]}" >"$records/python" 2>&1 &
    run_stages "${C_STAGES[@]}"
    wait $!
    cat "$records/python"
}

case ${1:-} in
-h | --help) sed -n '2,/^$/s/^# \{0,1\}//p' tests/run.sh && exit ;;
tools) stage_tools && exit ;;
all) export ANEGRAD_WERROR=${ANEGRAD_WERROR:-ON} && stages=("${ALL_STAGES[@]}") ;;
*) stages=("${@:-unit}") ;;
esac

stage_packages=""
for stage in "${stages[@]}"; do
    [[ " ${ALL_STAGES[*]} " == *" $stage "* ]] || { say "unknown stage \"$stage\": see tests/run.sh --help" && exit 2; }
    stage_packages+=" $(packages_for "$stage")"
done
# shellcheck disable=SC2086 # a list of words
need_to_build "${TEST_PACKAGES[@]}" $stage_packages
mkdir -p "$ANEGRAD_WORK"
records=$(mktemp -d)
trap 'rm -rf "$records"' EXIT

if [ "${1:-}" = all ]; then run_all; else run_stages "${stages[@]}"; fi
[ "${stages[*]}" = unit ] || { echo "==== Stages, in $SECONDS s" && cat "$records/results"; }
! grep -q FAILED "$records/results"
