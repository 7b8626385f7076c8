# CARL, and the baselines on its task, sized for a laptop. paper-carl.yaml has the paper's setting.
sft_steps: 40
sft_lr: 2e-4
prepare_steps: 8
prepare_lr: 5e-7 # the critic's gradient reaches the policy: at 1e-5 it forgets how to call a tool
head_lr: 1e-3
steps: 20
prompts: 8
group: 5
minibatch: 20
lr: 4e-6
max_calls: 7 # 15 segments
averaging: segment
value_clip: 0
kl: 0.001
entropy: 0.001

builtin:
  max_new_tokens: 64 # its turns are short
  context_tokens: 64

pocket:
  sft_steps: 600
  sft_lr: 1e-3
  prepare_steps: 20
  prepare_lr: 2e-6
  head_lr: 3e-3
  steps: 60
  prompts: 24
  minibatch: 60
  lr: 5e-5
  save_every: 200
