# ChatR1 against no intent reward, and against hit@3 in its place. Sizes are in configs/chatr1.yaml.
task: chatr1
settings: { eval_size: 1000 }
arms:
  sft: { method: sft }
  no-intent: { method: chatr1, intent: none }
  hit-at-3: { method: chatr1, intent: hit }
  chatr1: { method: chatr1 }
pair: [no-intent, chatr1]
columns:
  Answer F1, %: f1
  Query F1, %: query_f1
  MRR: mrr
