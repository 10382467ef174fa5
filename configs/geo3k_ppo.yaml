# geo3k_qwen2_5_vl.yaml's task by PPO. The critic sees the picture too, and shares the frozen base with the policy.
model:
  path: Qwen/Qwen2.5-VL-7B-Instruct
  lora: {rank: 16}
  processor: {max_pixels: 1003520}  # 1,280 tokens
data:
  train: data/geo3k/train.jsonl  # from data_tools/geo3k.py
  eval: data/geo3k/validation.jsonl
  max_prompt_tokens: 2048
rewards: {math: 0.9, format: 0.1}
algorithm:
  name: ppo
  minibatches: 4
  kl: {coef: 0.001}  # it is charged on each of up to 2,048 tokens, against a reward of at most 1
  critic: {warmup_steps: 5, lam: 1.0}  # a smaller lambda would hide the outcome from a long answer's first tokens
rollout: {prompts: 128, samples: 2, max_new_tokens: 2048, temperature: 1.0}
train: {epochs: 10, lr: 1.0e-5, save_every: 20}
eval: {every: 20, max_new_tokens: 2048}
output: runs/geo3k-ppo
