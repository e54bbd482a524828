# UniVL's sentiment regression. To read CMU-MOSI's transcripts too, add `--task.subtitles true`.
task: {name: regression}
stages:
  finetune:
    steps: 500
    global_batch_size: 64
    group_size: 8
    groups_per_micro_batch: 4
    learning_rate: 0.0001
    objectives: {values: 1}
    learning_rate_scales: {head: 10}
trainer: {validate_every: 250}
