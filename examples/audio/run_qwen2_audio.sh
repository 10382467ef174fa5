#!/usr/bin/env bash
# Qwen2-Audio-7B-Instruct on AVQA with all of its weights, as R1-AQA trained it.
# For one GPU of 40 GB, and 135 GB of host memory for the optimiser.
# Usage: run_qwen2_audio.sh [key=value ...]
source "$(dirname "$0")/../environment.sh"
exec lightrft train "$ROOT/configs/r1_aqa.yaml" "$@"
