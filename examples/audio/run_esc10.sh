#!/usr/bin/env bash
# whisper-tiny with SmolLM2-135M learns ESC-10's sounds by GRPO, and is then tested without them. For a CPU.
# Usage: [OUT=folder] run_esc10.sh ESC_FOLDER [key=value ...]
source "$(dirname "$0")/../environment.sh"
[ $# -ge 1 ] || { echo "Usage: $0 ESC_FOLDER [key=value ...]" >&2; exit 2; }
out="${OUT:-runs/esc10}"

python "$ROOT/examples/audio/esc10.py" "$1" "$out/data"
[ -d "$out/base" ] || lightrft compose --encoder openai/whisper-tiny --llm HuggingFaceTB/SmolLM2-135M-Instruct \
    --centre-on "$out/data/train.jsonl" "$out/base"
[ -d "$out/format/model" ] || lightrft sft "$ROOT/configs/esc10_format.yaml" \
    model.path="$out/base" data.train="$out/data/format.jsonl" output="$out/format"
run=("$ROOT/configs/esc10.yaml" data.train="$out/data/train.jsonl" data.eval="$out/data/test.jsonl" output="$out/grpo" "${@:2}")
lightrft train "${run[@]}" model.path="$out/format/model"
exec lightrft eval "${run[@]}" model.path="$out/grpo" --blind
