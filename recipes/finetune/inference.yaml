# HERO's video-language inference, as on VIOLIN: whether a statement is true of a clip and its subtitles.
task: {name: qa, subtitles: true}
stages:
  finetune:
    steps: 5000
    global_batch_size: 64
    group_size: 8
    groups_per_micro_batch: 4
    learning_rate: 0.0001
    objectives: {answers: 1}
    learning_rate_scales: {head: 10}
trainer: {validate_every: 250}
