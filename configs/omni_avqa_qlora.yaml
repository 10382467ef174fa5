# omni_avqa.yaml with adapters on a decoder in 4 bits (QLoRA). It needs the `bitsandbytes` extra.
model:
  path: Qwen/Qwen2.5-Omni-3B
  lora: {rank: 16}
  quantize: nf4
  train: [language]
data:
  train: data/avqa/train.jsonl  # from data_tools/avqa.py
  eval: null  # examples/audio/score_mmau.sh scores the run afterwards
rewards: {choice: 0.8, format: 0.2}
algorithm: {name: grpo, kl: {coef: 0.01}}
rollout: {prompts: 8, samples: 8, max_new_tokens: 256, temperature: 1.0}
train: {steps: 200, lr: 1.0e-5, save_every: 100}
output: runs/omni-avqa-qlora
