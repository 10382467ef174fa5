#!/usr/bin/env bash
# Qwen2.5-VL-7B-Instruct on Geo3K by PPO, with LoRA. For one GPU of 24 GB.
# Usage: run_geo3k_ppo.sh [key=value ...]
source "$(dirname "$0")/../environment.sh"
exec lightrft train "$ROOT/configs/geo3k_ppo.yaml" "$@"
