# Multiple choice, open questions and blanks to fill. For TVQA and How2QA, add `--task.subtitles true`.
task: {name: qa}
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
