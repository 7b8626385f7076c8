# R2IF against its baselines, and without each of its two rewards for reasoning. Sizes are in configs/r2if.yaml.
task: r2if
settings: { eval_size: 1000, ace_examples: 500 }
arms:
  sft: { method: sft }
  grpo: { method: grpo }
  toolrl: { method: toolrl }
  r2if: { method: r2if }
  no-cer: { method: r2if, cer_weight: 0 }
  no-smv: { method: r2if, smv_weight: 0 }
pair: [grpo, r2if]
columns:
  Accuracy, %: accuracy
  Seen tools, %: categories.seen_tools.accuracy
  Unseen tools, %: categories.unseen_tools.accuracy
  Refusals right, %: refusals_right
  ACE: ace
  Output tokens: tokens
  Call in reasoning, %: call_in_reasoning
