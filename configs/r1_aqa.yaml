# R1-AQA (Li et al., 2025): Qwen2-Audio-7B-Instruct learns AVQA by GRPO, with all of its weights.
# The optimiser is in host memory, so one GPU is enough. examples/audio/run_qwen2_audio_8gpu.sh shards it instead.
model:
  path: Qwen/Qwen2-Audio-7B-Instruct
  train: [encoder, projector, language]
data:
  train: data/avqa/train.jsonl  # from data_tools/avqa.py
  eval: null  # examples/audio/score_mmau.sh scores the run afterwards
  max_prompt_tokens: 512
rewards: {choice: 1.0, format: 1.0}
algorithm: {name: grpo, kl: {coef: 0.04}}
rollout: {prompts: 16, samples: 8, max_new_tokens: 256, temperature: 1.0}
train: {steps: 500, lr: 1.0e-6, save_every: 100, offload: true}
output: runs/r1-aqa
