# Qwen2.5-Omni-3B answers questions about videos, and hears their sound. A row is such as:
# {"video": "clips/1.mp4", "prompt": "What falls? Options: cup, ball. Answer in <answer> </answer>.",
#  "choices": ["cup", "ball"], "answer": "cup"}
# For Qwen2.5-VL or Qwen3-VL, set model.path and data.video.sound=false.
model:
  path: Qwen/Qwen2.5-Omni-3B
  lora: {rank: 16}
  processor: {video_max_pixels: 100352}  # 128 tokens for each pair of frames
data:
  train: data/video/train.jsonl
  video: {fps: 2, max_frames: 32, sound: true}
rewards: {choice: 1.0, format: 1.0}
algorithm: {name: grpo, kl: {coef: 0.04}}
rollout: {prompts: 8, samples: 8, max_new_tokens: 256, temperature: 1.0}
train: {steps: 300, lr: 1.0e-5, save_every: 100}
output: runs/video
