# CBT's action anticipation: the next action, from the ten seconds that end one second before it.
task: {name: anticipation, observed_seconds: 10, gap_seconds: 1}
stages:
  finetune:
    steps: 2000
    global_batch_size: 64
    group_size: 8
    groups_per_micro_batch: 4
    learning_rate: 0.0001
    objectives: {classes: 1}
    learning_rate_scales: {head: 10}
trainer: {validate_every: 250}
