# ChatR1, and the baselines on its task, sized for a laptop. paper-chatr1.yaml has the paper's setting.
sft_steps: 12
sft_lr: 2e-4
estimator: ppo
steps: 20
prompts: 8
group: 4
lr: 1e-5
critic_lr: 2e-5
head_lr: 1e-3
max_calls: 2
kl_reward: 0.001
entropy: 0.001

builtin:
  max_new_tokens: 64 # its turns are short

pocket:
  sft_steps: 700
  sft_lr: 1e-3
  steps: 60
  prompts: 32
  group: 2
  lr: 1.5e-4
  critic_lr: 3e-4
  save_every: 200
