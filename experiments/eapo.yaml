# EAPO against GRPO, and without each of its three parts. Sizes are in configs/eapo.yaml.
task: eapo
settings: { eval_size: 1000 }
arms:
  sft: { method: sft }
  grpo: { method: grpo }
  eapo: { method: eapo }
  no-tool-free: { method: eapo, tool_free: 0 }
  no-shaping: { method: eapo, shaping: false }
  no-reweighting: { method: eapo, reweighting: false }
pair: [grpo, eapo]
columns:
  Accuracy, %: accuracy
  Calls: tool_calls
  Calls, easy sums: categories.easy_sum.tool_calls
  Calls, known facts: categories.known_fact.tool_calls
  Calls, hard sums: categories.hard_sum.tool_calls
  Calls, two hops: categories.two_hop.tool_calls
