# Evaluates a model or a run on MMAU, greedily and with R1-AQA's prompt. examples/audio/score_mmau.sh runs it.
# Every row counts: there is no limit on a prompt's tokens, and a clip is cut to the longest that the model supports.
model:
  path: Qwen/Qwen2-Audio-7B-Instruct
data:
  eval: data/mmau/test-mini.jsonl  # from data_tools/mmau.py
  crop_audio: true  # 30 s for Qwen2-Audio. A warning counts the cropped clips
rewards: {choice: 1.0, format: 1.0}
eval: {max_new_tokens: 256}
output: runs/mmau
