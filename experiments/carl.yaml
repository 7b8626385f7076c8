# CARL against credit for the whole trajectory, and without its critic's warm-up. Sizes are in configs/carl.yaml.
task: carl
settings: { eval_size: 2000 }
arms:
  sft: { method: sft }
  ppo: { method: ppo }
  grpo: { method: grpo }
  carl: { method: carl }
  no-warm-up: { method: carl, prepare_steps: 0 }
pair: [grpo, carl]
columns:
  EM, %: accuracy
  Tier 2 EM, %: tier2_accuracy
  Tier 2 calls: tier2_calls
  Tier 1 calls: tier1_calls
  Tier AUC: auc
  ECE: ece
  Explained variance: explained_variance
  Opposite signs, %: opposite_signs
