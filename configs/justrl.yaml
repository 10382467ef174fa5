# JustRL (He et al., 2025): plain GRPO on DAPO-Math-17k, with a higher upper clip and no KL or length penalty.
# The reward differs: JustRL matches strings, and `math` also accepts an equal expression.
model:
  path: deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B
data:
  train: data/dapo-math/train.jsonl  # both from data_tools/dapo_math.py
  eval: data/dapo-math/aime24.jsonl
  max_prompt_tokens: 1024
  skip_bad_rows: true  # JustRL filters out longer prompts; each is listed
rewards: {math: 1.0}
algorithm:
  name: grpo
  aggregation: token_mean
  minibatches: 4  # of 64 prompts
  clip: {low: 0.2, high: 0.28, dual: 10}
  kl: {coef: 0}
rollout: {prompts: 256, samples: 8, max_new_tokens: 15360, temperature: 1.0}
train:
  steps: 4000
  lr: 1.0e-6
  warmup_steps: 10
  weight_decay: 0.1
  save_every: 20
# Evaluation has twice the room of training, and its accuracy is the mean of 32 samples.
eval: {every: 100, samples: 32, max_new_tokens: 31744, temperature: 0.7, top_p: 0.9}
output: runs/justrl
