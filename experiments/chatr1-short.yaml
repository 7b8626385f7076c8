# chatr1.yaml after a short warm start. The paper has none, so its answer reward is sparse, and a short one keeps it so.
# Each arm has the better of the learning rates 1e-4 and 2e-4 on seed 100; no-intent also runs at chatr1's.
task: chatr1
settings:
  eval_size: 1000
  pocket: { sft_steps: 250, steps: 50, critic_lr: 5e-4, head_lr: 3e-3 }
arms:
  sft: { method: sft }
  no-intent: { method: chatr1, intent: none, pocket: { lr: 1e-4 } }
  no-intent-same-lr: { method: chatr1, intent: none, pocket: { lr: 2e-4 } }
  hit-at-3: { method: chatr1, intent: hit, pocket: { lr: 1e-4 } }
  chatr1: { method: chatr1, pocket: { lr: 2e-4 } }
pair: [no-intent, chatr1]
columns:
  Answer F1, %: f1
  Query F1, %: query_f1
  MRR: mrr
