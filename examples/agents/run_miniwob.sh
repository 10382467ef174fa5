#!/usr/bin/env bash
# SmolLM2-135M learns two MiniWoB++ pages by WebRL. For a 2-core CPU; it needs the `web` extra and Chromium.
# Usage: [OUT=folder] [MODEL=name] run_miniwob.sh [key=value ...]
source "$(dirname "$0")/../environment.sh"
needs_extra web miniwob
out="${OUT:-runs/miniwob}"
pages="$ROOT/examples/agents/miniwob_pages.py"

[ -f "$out/data/clicks.jsonl" ] || python "$ROOT/examples/agents/miniwob_data.py" "$out/data"
[ -d "$out/start/model" ] || lightrft sft "$ROOT/configs/miniwob_start.yaml" ${MODEL:+model.path="$MODEL"} \
    data.train="$out/data/clicks.jsonl" output="$out/start"
exec lightrft train "$ROOT/configs/miniwob.yaml" model.path="$out/start/model" \
    agent.environment="$pages:MiniWoB" agent.curriculum.proposer="$pages:more_like" \
    data.train="$out/data/train.jsonl" data.eval="$out/data/test.jsonl" output="$out/webrl" "$@"
