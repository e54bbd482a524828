# VICTOR's classification into a category at each of several levels. Name your own with --task.kinds.
task: {name: classification, kinds: [top, leaf]}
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
