# GRPO on the outcome reward alone. The warm start and the batch come from the task's file.
estimator: grpo
averaging: token
kl_reward: 0
