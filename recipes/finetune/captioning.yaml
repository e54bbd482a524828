# Captioning, with the model's own decoder or causal attention if it has either, and otherwise with a new decoder.
task: {name: captioning, label_smoothing: 0.1}
stages:
  finetune:
    steps: 5000
    global_batch_size: 64
    group_size: 8
    groups_per_micro_batch: 4
    learning_rate: 0.0001
    objectives: {words: 1}
    learning_rate_scales: {head: 10}
trainer: {validate_every: 250}
