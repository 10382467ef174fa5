# R1-AQA's recipe with LoRA: adapters on the language model, and a frozen encoder.
model:
  path: Qwen/Qwen2-Audio-7B-Instruct
  lora: {rank: 16}
  train: [language]
data:
  train: data/avqa/train.jsonl  # from data_tools/avqa.py
  eval: null  # examples/audio/score_mmau.sh scores the run afterwards
  max_prompt_tokens: 512
rewards: {choice: 1.0, format: 1.0}
algorithm: {name: grpo, kl: {coef: 0.04}}
rollout: {prompts: 16, samples: 8, max_new_tokens: 256, temperature: 1.0}
train: {steps: 500, lr: 1.0e-5, save_every: 100}
output: runs/r1-aqa-lora
