# Action recognition by one linear layer on the frozen model.
task: {name: classification, frozen: true}
model: {dropout: 0}
stages:
  finetune:
    steps: 2000
    global_batch_size: 64
    group_size: 8
    groups_per_micro_batch: 4
    learning_rate: 0.01
    objectives: {classes: 1}
trainer: {validate_every: 250}
