#!/usr/bin/env bash
# Scores a run or a model on MMAU: converts its rows, samples an answer to each, and applies the official rule.
# The results go to evaluations/ in the run's folder, or else in runs/mmau. Flags go to data_tools/mmau.py.
# Usage: score_mmau.sh RUN_OR_MODEL MMAU_JSON [--audio CLIPS] [--think] [--skip-missing] [key=value ...]
source "$(dirname "$0")/../environment.sh"
[ $# -ge 2 ] || { echo "Usage: $0 RUN_OR_MODEL MMAU_JSON [--audio CLIPS] [key=value ...]" >&2; exit 2; }
if [ -f "$1/environment.json" ]; then out="$1"; else out=runs/mmau; fi
convert=(python "$ROOT/data_tools/mmau.py" "$2")
evaluate=(lightrft eval "$ROOT/configs/mmau.yaml" model.path="$1")
flags=()
for argument in "${@:3}"; do
    if [[ "$argument" == output=* ]]; then out="${argument#*=}"
    elif [[ "$argument" =~ ^[a-z][a-z_.]*= ]]; then evaluate+=("$argument")
    else flags+=("$argument"); fi
done

rows="$out/evaluations/mmau.jsonl"
rm -f "$rows"  # converted afresh, so that it follows MMAU_JSON and the flags
"${convert[@]}" "$rows" ${flags[@]+"${flags[@]}"}
"${evaluate[@]}" data.eval="$rows" output="$out"
# The evaluation has just written the newest predictions.
predictions="$(ls -t "$out"/evaluations/*_mmau/predictions.json | sed -n 1p)"
printf '\nBy the official rule:\n'
exec lightrft score "$predictions" --benchmark mmau
