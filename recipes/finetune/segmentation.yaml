# Action segmentation, as on COIN: a class for each row of a video.
task: {name: segmentation}
stages:
  finetune:
    steps: 2000
    global_batch_size: 64
    group_size: 8
    groups_per_micro_batch: 4
    learning_rate: 0.0001
    objectives: {frames: 1}
    learning_rate_scales: {head: 10}
trainer: {validate_every: 250}
