#!/usr/bin/env bash
# Runs the queue, and the Neural Engine's worker on it, over the real libdispatch that macOS uses.
set -euo pipefail
# shellcheck source=cmake/setup.sh
source "$(dirname "${BASH_SOURCE[0]}")/../../cmake/setup.sh"

tools=${ANEGRAD_TOOLS:-$ANEGRAD_WORK/conda}
[ -f "$tools/lib/libdispatch.so" ] || { say "This check needs conda-forge's libdispatch." && exit 77; }
prefix=$ANEGRAD_WORK/dispatch
folder=$ANEGRAD_BUILD-gcd

# A prefix with libdispatch alone, so that conda's other headers and libraries do not hide the system's.
mkdir -p "$prefix/include"
ln -sfn "$tools/include/dispatch" "$prefix/include/dispatch"
ln -sfn "$tools/include/os" "$prefix/include/os"
printf '#ifndef __has_%s\n#define __has_%s(x) 0\n#endif\n' feature{,} extension{,} >"$prefix/include/for_gcc.h.new"
cmp -s "$prefix"/include/for_gcc.h{.new,} || mv "$prefix"/include/for_gcc.h{.new,}

build "$folder" anegrad_test_support -DANEGRAD_BUILD_EXAMPLES=OFF -DCMAKE_BUILD_TYPE=Debug \
    "-DCMAKE_C_FLAGS_DEBUG=-O0 -DAG__USE_GCD -isystem '$prefix/include' -include for_gcc.h" \
    "-DCMAKE_C_STANDARD_LIBRARIES='$tools/lib/libdispatch.so' '-Wl,-rpath,$tools/lib' -pthread"
tests=(queue)
if grep -q anegrad_standin_library "$folder/CMakeFiles/TargetDirectories.txt"; then tests+=(ane_faults); fi
quietly cmake --build "$folder" --parallel "$JOBS" --target "${tests[@]/#/test_}"
nm -Du "$(find "$folder" -name test_queue -type f)" | grep dispatch_async_f >/dev/null ||
    { say "The queue does not use GCD." && exit 1; }
ctest --test-dir "$folder" --tests-regex "^($(IFS='|' && echo "${tests[*]}"))\$" --no-tests=error --output-on-failure
