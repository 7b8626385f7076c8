# Search-R1: PPO as in its paper, or GRPO with --estimator grpo. Sized for a laptop.
sft_steps: 12
sft_lr: 2e-4
estimator: ppo
steps: 20
prompts: 8
group: 4
lr: 1e-5
critic_lr: 2e-5
head_lr: 1e-3
max_calls: 4
kl_reward: 0.001
entropy: 0.001

builtin:
  max_new_tokens: 64 # its turns are short

pocket:
  sft_steps: 600
  sft_lr: 1e-3
  steps: 100
  prompts: 24
  lr: 1e-4
  critic_lr: 5e-4
  save_every: 200
