# WebRL on MiniWoB++, for a 2-core CPU. Each step is a phase.
model:
  path: runs/miniwob/start/model
  lora: {rank: 8}
data:
  train: runs/miniwob/data/train.jsonl
  eval: runs/miniwob/data/test.jsonl
  system: ""
agent:
  environment: examples/agents/miniwob_pages.py:MiniWoB
  max_turns: 3
  side_by_side: 12
  history: 0  # the page shows what has been done
  replay: {max_scored: 48}
  curriculum: {proposer: "examples/agents/miniwob_pages.py:more_like", share: 0.5}
# A new critic says 0.5 of every state. If the policy learnt from that, it would move away from all that it does.
algorithm: {name: webrl, minibatches: 8, critic: {lr: 2.0e-4, warmup_steps: 1}}
rollout: {prompts: 16, samples: 6, max_new_tokens: 12, temperature: 0.8}
# The pages are short, which the memory plan cannot know beforehand.
train: {steps: 10, lr: 4.0e-4, schedule: linear, save_every: 1, micro_batch_tokens: 4096, gradient_checkpointing: false}
eval: {every: null, max_new_tokens: 12}
output: runs/miniwob/webrl
