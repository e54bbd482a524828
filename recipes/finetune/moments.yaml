# HERO's moment retrieval. For TVR and How2R, add `--task.subtitles true`.
task: {name: moments}
video: {long_clips: spread}
stages:
  finetune:
    steps: 5000
    global_batch_size: 64
    group_size: 16
    groups_per_micro_batch: 4
    learning_rate: 0.0001
    objectives: {span: 1, pairs: 1}
trainer: {validate_every: 250}
