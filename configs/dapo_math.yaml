# DAPO (Yu et al., 2025) on DAPO-Math-17k. The paper trains Qwen2.5-32B; this one is small enough for one GPU.
model:
  path: Qwen/Qwen2.5-1.5B
data:
  train: data/dapo-math/train.jsonl  # both from data_tools/dapo_math.py
  eval: data/dapo-math/aime24.jsonl
  max_prompt_tokens: 2048
rewards: {math: 2.0}  # DAPO pays -1 or 1, and its over-long penalty is sized for that gap
algorithm:
  name: dapo  # clip 0.2 / 0.28, token mean, dynamic sampling, and a penalty over the last fifth (4,096 tokens)
  minibatches: 16  # of 32 prompts
  max_refills: 29  # DAPO gives up after 10 batches of 1,536 prompts
rollout: {prompts: 512, samples: 16, max_new_tokens: 20480, temperature: 1.0}
train:
  steps: 300
  lr: 1.0e-6
  warmup_steps: 10
  weight_decay: 0.1
  save_every: 5
eval: {every: 5, samples: 32, max_new_tokens: 20480, temperature: 1.0}
output: runs/dapo-math
