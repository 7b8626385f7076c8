# CARL against credit for the whole trajectory, and without its critic's warm-up. Sizes are in configs/carl.yaml.
task: carl
settings: { eval_size: 2000 }
arms:
  sft: { method: sft }
  # The warm-up plays as many episodes as 21 RL steps do, so the arms without it take that many more steps.
  ppo: { method: ppo, pocket: { steps: 53 } }
  grpo: { method: grpo, pocket: { steps: 53 } }
  carl: { method: carl }
  no-warm-up: { method: carl, prepare_steps: 0, pocket: { steps: 53 } }
pair: [grpo, carl]
columns:
  EM, %: accuracy
  Tier 2 EM, %: tier2_accuracy
  Tier 2 calls: tier2_calls
  Tier 1 calls: tier1_calls
  Tier AUC: auc
  ECE: ece
  Explained variance: explained_variance
  Sign accuracy: sign_accuracy
  Opposite signs, %: opposite_signs
