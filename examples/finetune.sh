#!/usr/bin/env bash
# The steps of docs/tutorial.md: gets a model, makes a small task, fine-tunes, scores and exports.
#
# Usage: examples/run.sh --finetune [MODEL_FOLDER]
#
# OUT changes where the data, the adapter and the GGUF file go.
set -euo pipefail
# shellcheck source=cmake/setup.sh
source "$(dirname "${BASH_SOURCE[0]}")/../cmake/setup.sh"

# download REPOSITORY FOLDER: a file gets its name only once it is whole.
download() {
    local file
    mkdir -p "$2"
    for file in config.json generation_config.json tokenizer.json tokenizer_config.json model.safetensors; do
        [ ! -f "$2/$file" ] || continue
        say "Downloading $file of $1"
        curl --fail --location --silent --show-error --output "$2/$file.part" \
            "${HF_ENDPOINT:-https://huggingface.co}/$1/resolve/main/$file"
        mv "$2/$file.part" "$2/$file"
    done
}

# write_dates FIRST COUNT: rows that turn a date into ISO form. No two of the first 30,240 have the same date.
write_dates() {
    local months=(January February March April May June July August September October November December)
    local row date year month day prompt
    for ((row = $1; row < $1 + $2; row++)); do
        date=$((row * 18691 % 30240))
        year=$((1950 + date / 336)) month=$((date / 28 % 12)) day=$((1 + date % 28))
        prompt="$day ${months[month]} $year"
        ((row % 5 < 2)) || prompt="${months[month]} $day, $year"
        printf '{"prompt": "%s", "completion": "%d-%02d-%02d"}\n' "$prompt" $year $((month + 1)) $day
    done
}

show_and_run() {
    say $'\n'"\$ anegrad$(printf ' %q' "$@")"
    "$ANEGRAD_BUILD/anegrad" "$@"
}

[ $# -le 1 ] || { say "Usage: examples/run.sh --finetune [MODEL_FOLDER]" && exit 2; }
model=${1:-$ANEGRAD_WORK/SmolLM2-135M-Instruct}
if [ $# = 0 ]; then
    need curl::curl
    download HuggingFaceTB/SmolLM2-135M-Instruct "$model"
fi
[ -d "$model" ] || { say "$model: no such folder" && exit 1; }
need_to_build ""
build "$ANEGRAD_BUILD" anegrad_cli

out=${OUT:-runs/dates-$(date +%Y%m%d-%H%M%S)}
[ ! -e "$out" ] || { say "$out exists already: set OUT to a new folder" && exit 1; }
mkdir -p "$out/data"
write_dates 0 200 >"$out/data/train.jsonl"
write_dates 200 40 >"$out/data/test.jsonl"

show_and_run finetune --model "$model" --data "$out/data" --out "$out/adapter"
show_and_run eval --adapter "$out/adapter" --data "$out/data" --exact-match
show_and_run export --adapter "$out/adapter" --format gguf --dtype bf16 --out "$out/dates.gguf"
say $'\n'"The report is $out/adapter/report.html. For Ollama: ollama create dates -f $(printf %q "$out/Modelfile")"
