# ChatR1 at its paper's size (arXiv:2510.13312). NOT RUN at this size.
#
#   torchrun --nproc-per-node 8 train.py --config paper-chatr1 --data qrecc_train.json --retriever URL
#
# Data: QReCC (apple/ml-qrecc on GitHub) or TopiOCQA (McGill-NLP/topiocqa). Their collections are too large to hold in
# memory: serve one with Search-R1's E5 server (PeterGriffinJin/Search-R1). TopiOCQA's rows have no rewrite, so add a
# `rewrite` to each, or the intent reward is 0.
method: chatr1

# From the paper and its code
sft_steps: 0 # no warm start
estimator: ppo
lr: 1e-6
critic_lr: 1e-5
head_lr: 1e-5
gamma: 1
lam: 1
value_clip: 0.5
kl_reward: 0.001
entropy: 0.001
epochs: 1
alpha: 0.2
max_calls: 2
retriever: intfloat/e5-base-v2
top_k: 3

# Ours: chosen here, and not checked against the paper or its code
model: Qwen/Qwen2.5-3B-Instruct # the paper's size is 3B
sft_batch: 64 # these three matter only with --sft-steps
sft_lr: 1e-5
sft_examples: 0
steps: 500
prompts: 512
group: 1
minibatch: 128
temperature: 1
max_new_tokens: 512
max_context: 4096
passage_chars: 1000
eval_size: 1000
eval_every: 50
save_every: 25
gradient_checkpointing: true
micro_tokens: 4096
cache_tokens: 131072
