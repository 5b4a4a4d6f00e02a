# Runs the tests of the CPU's results with a few of the library's files compiled another way. The rest comes from
# the native build, which keeps this quick.
# shellcheck source=cmake/setup.sh
source "$(dirname "${BASH_SOURCE[0]}")/../../cmake/setup.sh"

# recompile FOLDER FILE FLAGS...: FILE is below lib/.
recompile() {
    mkdir -p "$1"
    cc -std=c11 -D_GNU_SOURCE -ffp-contract=off -O1 "-I$ANEGRAD_ROOT/include" "-I$ANEGRAD_ROOT/lib" "${@:3}" \
        -c "$ANEGRAD_ROOT/lib/$2" -o "$1/$(basename "$2").o"
}

# relink FOLDER: links FOLDER/test_matmul and FOLDER/test_conformance, with its objects before the library's.
relink() {
    local test libraries tests=$ANEGRAD_BUILD/tests
    for test in matmul conformance; do
        build "$ANEGRAD_BUILD" "test_$test"
        mapfile -t libraries < <(sed -n 's/^ANEGRAD_.*_LIBRARY:[A-Z]*=\//\//p' "$ANEGRAD_BUILD/CMakeCache.txt")
        cc -o "$1/test_$test" "$1"/*.o "$tests/conformance/CMakeFiles/test_$test.dir"/*.o \
            "$tests/conformance/libanegrad_test_reference.a" "$tests/libanegrad_test_support.a" \
            "${libraries[@]}" -lm -ldl -pthread
    done
}
