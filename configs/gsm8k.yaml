# Qwen2.5-1.5B-Instruct learns GSM8K by GRPO: the cheapest text recipe.
model:
  path: Qwen/Qwen2.5-1.5B-Instruct
data:
  train: data/gsm8k/train.jsonl  # from data_tools/gsm8k.py
  eval: data/gsm8k/test.jsonl
rewards: {math: 0.9, format: 0.1}
algorithm: {name: grpo, kl: {coef: 0.001}}
rollout: {prompts: 64, samples: 8, max_new_tokens: 1024, temperature: 1.0}
train: {epochs: 2, lr: 1.0e-6, save_every: 50}
eval: {every: 50, max_new_tokens: 1024}
output: runs/gsm8k
