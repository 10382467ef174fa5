#!/usr/bin/env bash
# The first layers of SmolLM2-135M learn to say digits in Mimi's codes, by sft and then GRPO. For a CPU.
# It needs: pip install piper-tts
# Usage: [OUT=folder] [STRINGS=600] [START="key=value ..."] run_say_digits.sh [key=value ...]
# START holds overrides for sft, and the others are for GRPO.
source "$(dirname "$0")/../environment.sh"
out="${OUT:-runs/say-digits}"
read -ra start <<< "${START:-}"

[ -f "$out/data/train.jsonl" ] || python "$ROOT/examples/audio/digit_strings.py" "$out/data" --strings "${STRINGS:-600}"
# The task needs about 3,000 examples, which 4 of the 30 layers can see in a few minutes.
[ -f "$out/llm/model.safetensors" ] || python - "$out/llm" <<'PYTHON'
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

logging.set_verbosity_error()  # it would list the layers that are left out
logging.disable_progress_bar()
name = "HuggingFaceTB/SmolLM2-135M-Instruct"
AutoTokenizer.from_pretrained(name).save_pretrained(sys.argv[1])
AutoModelForCausalLM.from_pretrained(name, num_hidden_layers=4).save_pretrained(sys.argv[1])
PYTHON
[ -d "$out/base" ] || lightrft compose --codec kyutai/mimi --codebooks 4 --llm "$out/llm" "$out/base"
[ -d "$out/start/model" ] || lightrft sft "$ROOT/configs/say_digits_start.yaml" model.path="$out/base" \
    data.train="$out/data/train.jsonl" output="$out/start" ${start[@]+"${start[@]}"}
exec lightrft train "$ROOT/configs/say_digits.yaml" model.path="$out/start/model" \
    data.train="$out/data/train.jsonl" data.eval="$out/data/validation.jsonl" output="$out/grpo" "$@"
