sft_steps: 40
sft_batch: 8
sft_lr: 2e-4
steps: 30
prompts: 8
group: 8
lr: 2e-5
pocket:
  encoder: words
  sft_steps: 600
  sft_batch: 16
  sft_lr: 3e-3
  steps: 100
  prompts: 16
  lr: 1e-4
  micro_tokens: 4096
  save_every: 200
