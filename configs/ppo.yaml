# Token-level PPO on the outcome reward alone. The warm start and the batch come from the task's file.
estimator: ppo
averaging: token
value_clip: 0.5
