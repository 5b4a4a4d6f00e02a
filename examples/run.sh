#!/usr/bin/env bash
# Installs what is missing, builds, trains a small model for about a minute and prints a sample.
#
# Usage: examples/run.sh [TEXT...]
#        examples/run.sh --finetune [MODEL_FOLDER]
#
# TEXT is files or folders of text; by default, this project's own docs and source.
# TRAIN_TIME (such as 10s or 1h) changes how long it trains, and OUT where the model goes.
# --finetune follows docs/tutorial.md instead. By default it downloads SmolLM2-135M-Instruct (270 MB).
set -euo pipefail
# shellcheck source=cmake/setup.sh
source "$(dirname "${BASH_SOURCE[0]}")/../cmake/setup.sh"

case ${1:-} in -h | --help) sed -n '2,/^set /s/^# \{0,1\}//p' "$0" && exit ;; esac
if [ "${1:-}" = --finetune ]; then exec "$ANEGRAD_ROOT/examples/finetune.sh" "${@:2}"; fi
for path in "$@"; do
    [ -e "$path" ] || { say "$path: no such file or folder" && exit 1; }
done
prompt=$'\n'
if [ $# = 0 ]; then
    set -- "$ANEGRAD_ROOT"/{docs,include,kernels,lib,examples/cli}
    prompt='static ag_status '
fi

need_to_build ""
build "$ANEGRAD_BUILD" anegrad_cli

anegrad=$ANEGRAD_BUILD/anegrad
out=${OUT:-runs/example-$(date +%Y%m%d-%H%M%S)}
"$anegrad" train --config "$ANEGRAD_ROOT/examples/configs/tiny.json" --data "$@" --out "$out" \
    --seq 256 --batch 4 --lr 2e-3 --time "${TRAIN_TIME:-60s}"

say $'\nA sample:'
printf %s "$prompt"
"$anegrad" generate --model "$out" --prompt "$prompt" --max-tokens 230 --temperature 0.7
say $'\n'"For more: $(printf '%q generate --model %q' "$anegrad" "$out") --prompt TEXT"
