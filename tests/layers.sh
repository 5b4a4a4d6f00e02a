#!/usr/bin/env bash
# Checks that includes point one way. A folder of lib/ may include only from itself and from the folders that
# lib/CMakeLists.txt lists before it, and kernels/ may include from none of them. The examples are not
# given lib/ as an include path at all.
set -euo pipefail
cd "$(dirname "$0")/.."

# refuse FOLDER [FORBIDDEN...]: prints each include of a forbidden folder, and fails if there is one.
refuse() {
    local folder=$1 IFS='|'
    shift
    [ $# = 0 ] || ! grep -rnE "^ *# *include +[\"<](\.\./)*(lib/)?($*)/" "$folder"
}

# shellcheck disable=SC2207 # one word on each line
layers=($(sed -n 's/^add_subdirectory(\(.*\))$/\1/p' lib/CMakeLists.txt) mpi)
status=0
for folder in lib/*/; do
    [[ " ${layers[*]} " == *" $(basename "$folder") "* ]] || { echo "lib/CMakeLists.txt omits $folder" && status=1; }
done
for i in "${!layers[@]}"; do
    refuse "lib/${layers[i]}" "${layers[@]:i+1}" || status=1
done
refuse kernels "${layers[@]}" || status=1
[ $status = 0 ] || echo "These break the order of the folders: see docs/architecture.md."
exit $status
