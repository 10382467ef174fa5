# Qwen2.5-Omni-3B's thinker learns AVQA. The batch, rate, KL and reward weights are those of NeMo-RL's recipe.
model:
  path: Qwen/Qwen2.5-Omni-3B
  train: [language]
data:
  train: data/avqa/train.jsonl  # from data_tools/avqa.py
  eval: null  # examples/audio/score_mmau.sh scores the run afterwards
rewards: {choice: 0.8, format: 0.2}
algorithm: {name: grpo, kl: {coef: 0.01}}
rollout: {prompts: 8, samples: 8, max_new_tokens: 256, temperature: 1.0}
train: {steps: 200, lr: 1.0e-6, save_every: 100}
output: runs/omni-avqa
