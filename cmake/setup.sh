# shellcheck shell=bash
# Sourced by examples/run.sh and tests/run.sh: installs what is missing, and builds.
# It keeps to the bash 3.2 of macOS.

ANEGRAD_ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
export ANEGRAD_BUILD=${ANEGRAD_BUILD:-$ANEGRAD_ROOT/build}
export ANEGRAD_WORK=${ANEGRAD_WORK:-$ANEGRAD_ROOT/build-tools}
JOBS=$(getconf _NPROCESSORS_ONLN)

have() { command -v "$1" >/dev/null; }
say() { printf '%s\n' "$*" >&2; }

# quietly COMMAND...: shows its output only if it fails.
quietly() {
    local output
    output=$("$@" 2>&1) && return
    grep -v '^\[[0-9]*/[0-9]*\] ' <<<"$output" >&2 # without Ninja's progress
    return 1
}

# Without root, Debian packages are unpacked here, and the build is pointed at them.
UNPACKED=$ANEGRAD_WORK/packages

use_unpacked() {
    [ -d "$UNPACKED/usr" ] || return 0
    local arch libraries
    arch=$(cc -print-multiarch)
    libraries=$UNPACKED/lib/$arch:$UNPACKED/usr/lib/$arch:$UNPACKED/usr/lib/$arch/openblas-pthread
    export PATH=$UNPACKED/usr/bin:$PATH
    export LD_LIBRARY_PATH=$libraries${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
    export CMAKE_LIBRARY_PATH=$libraries
    export CMAKE_INCLUDE_PATH=$UNPACKED/usr/include:$UNPACKED/usr/include/$arch/openblas-pthread
    export LDFLAGS="${LDFLAGS:-} -Wl,--disable-new-dtags,-rpath,\"$libraries\""
}

unpack_packages() {
    local apt=$UNPACKED/apt package
    local private=(-o "Dir::State::Lists=$apt/lists" -o "Dir::Cache=$apt" -o Debug::NoLocking=1)
    have cc || { say "There is no C compiler. As root, run: apt-get install $*" && return 1; }
    say "Without root or sudo, they are unpacked into $UNPACKED."
    mkdir -p "$apt/lists/partial" "$apt/archives/partial"
    quietly apt-get "${private[@]}" update
    quietly apt-get "${private[@]}" install -y --download-only --no-install-recommends "$@"
    for package in "$apt"/archives/*.deb; do
        # An upgrade, of the C library above all, must not come before the system's own copy.
        is_installed "$(dpkg-deb --field "$package" Package)" || dpkg -x "$package" "$UNPACKED"
        rm "$package"
    done
    printf '%s\n' "$@" >>"$UNPACKED/installed"
    use_unpacked
}

apt_install() {
    local as_root=(env DEBIAN_FRONTEND=noninteractive)
    if [ "$(id -u)" != 0 ]; then
        if have sudo && { sudo -n true 2>/dev/null || { [ -t 0 ] && sudo -v; }; }; then
            as_root=(sudo "${as_root[@]}")
        else
            unpack_packages "$@"
            return
        fi
    fi
    quietly "${as_root[@]}" apt-get update || true # one broken source need not stop the rest
    quietly "${as_root[@]}" apt-get -o DPkg::Lock::Timeout=600 install -y --no-install-recommends "$@"
}

is_installed() {
    if have apt-get; then
        [ "$(dpkg-query -W -f '${db:Status-Status}' "$1" 2>/dev/null)" = installed ] ||
            grep -qsxF "$1" "$UNPACKED/installed"
    else
        [ -e "$(brew --prefix)/opt/$1" ]
    fi
}

# need APT:BREW[:COMMAND]...: installs the packages that are missing. An empty name means that the system
# needs none. A package whose COMMAND is on the PATH counts as installed.
need() {
    local entry apt brew command package missing=()
    if ! have apt-get && ! have brew; then
        if [ "$(uname)" != Darwin ]; then
            say "Neither apt nor Homebrew is here, so nothing is installed. In Debian's names, this needs: ${*%%:*}"
            return
        fi
        for entry in "$@"; do
            IFS=: read -r apt brew command <<<"$entry"
            [ -z "$brew" ] || missing+=("$brew")
        done
        [ ${#missing[@]} -gt 0 ] || return 0
        say "Homebrew (https://brew.sh) is not here, so these cannot be installed: ${missing[*]}"
        have cmake || { say "Install Homebrew, and run this again." && exit 1; }
        return
    fi
    for entry in "$@"; do
        IFS=: read -r apt brew command <<<"$entry"
        if have apt-get; then package=$apt; else package=$brew; fi
        [ -z "$package" ] || { [ -n "$command" ] && have "$command"; } || is_installed "$package" ||
            missing+=("$package")
    done
    [ ${#missing[@]} -gt 0 ] || return 0
    say "Installing ${missing[*]}"
    if have apt-get; then apt_install "${missing[@]}"; else brew install "${missing[@]}"; fi
}

# need_to_build [PACKAGE...]: what the library and the command need, and more.
need_to_build() {
    need gcc::cc libc6-dev: cmake:cmake:cmake ninja-build:ninja:ninja libcjson-dev:cjson libpcre2-dev:pcre2 \
        libutf8proc-dev:utf8proc libcsv-dev:libcsv zlib1g-dev: libopenblas-dev: "$@"
}

# build FOLDER TARGET [CMAKE OPTION...]
build() {
    local folder=$1 target=$2
    shift 2
    if [ ! -f "$folder/CMakeCache.txt" ] && have ninja; then set -- -G Ninja "$@"; fi
    say "Building in $folder"
    quietly cmake -S "$ANEGRAD_ROOT" -B "$folder" ${ANEGRAD_WERROR:+"-DANEGRAD_WERROR=$ANEGRAD_WERROR"} "$@"
    quietly cmake --build "$folder" --target "$target" --parallel "$JOBS"
}

use_unpacked
