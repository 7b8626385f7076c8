# EAPO, and the baselines on its task, sized for a laptop. paper-eapo.yaml has the paper's setting.
sft_steps: 40
sft_lr: 2e-4
steps: 25
prompts: 6
group: 16
lr: 2e-5

builtin:
  sft_steps: 100 # after 40 it hardly ever answers from memory, so RL has nothing to reward
  max_new_tokens: 64 # its turns are short

pocket:
  sft_steps: 1000
  sft_lr: 1e-3
  steps: 60
  prompts: 8
  lr: 5e-5
  save_every: 200
