# The supervised start of the MiniWoB++ agent: the few episodes that a random clicker won.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 8}
data:
  train: runs/miniwob/data/clicks.jsonl
  system: ""  # the chat model's own would double the prompt
rollout: {prompts: 8}
train: {steps: 24, lr: 1.0e-3, schedule: linear, save_every: null}
output: runs/miniwob/start
