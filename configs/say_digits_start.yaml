# Teaches the composed model to say strings of digits, from a Piper voice.
# examples/audio/run_say_digits.sh runs it, and then say_digits.yaml.
model:
  path: runs/say-digits/base  # all weights train, because the speech tokens' embeddings are new
data:
  train: runs/say-digits/data/train.jsonl
rollout: {prompts: 8}
train: {steps: 400, lr: 1.0e-3, adam_betas: [0.9, 0.95], warmup_steps: 10, schedule: linear, save_every: null}
output: runs/say-digits/start
