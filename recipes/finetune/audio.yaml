# VATT's audio event classification, as on ESC-50. For AudioSet, add `--task.multi_label true`.
task: {name: classification, modality: audio, label_smoothing: 0.1}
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
