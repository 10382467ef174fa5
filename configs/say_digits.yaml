# GRPO makes the digits easier to understand. wav2vec 2.0 pays, and Whisper judges. For a 2-core CPU.
model:
  path: runs/say-digits/start/model
  lora: {rank: 16}
data:
  train: runs/say-digits/data/train.jsonl
  eval: runs/say-digits/data/validation.jsonl  # test.jsonl is for the settings that this one has chosen
rewards: {intelligibility: 1.0}
reward_settings:
  intelligibility:
    model: facebook/wav2vec2-base-960h
    eval_model: openai/whisper-base  # after the codec, whisper-tiny gets a third of the training clips' words wrong
    language: en
    unit: character  # three words give a group too few different rewards
algorithm: {name: grpo, kl: {coef: 0}}  # in so few steps, the reference's pass costs more than it saves
rollout: {prompts: 4, samples: 8, max_new_tokens: 128, temperature: 1.0}  # 2.6 s
train: {steps: 70, lr: 2.0e-3, schedule: linear}
eval: {every: null, max_new_tokens: 128, temperature: 0.8, best: corpus_wer}
output: runs/say-digits/grpo
