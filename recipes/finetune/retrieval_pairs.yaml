# Text-video retrieval by scoring pairs. A model that has no such score gets a new one. For re-ranking, train both
# ways with `--stages.finetune.objectives.embeddings 1`.
task: {name: retrieval}
stages:
  finetune:
    steps: 2000
    global_batch_size: 64
    group_size: 8
    groups_per_micro_batch: 4
    learning_rate: 0.0001
    objectives: {pairs: 1}
    learning_rate_scales: {head: 10}
trainer: {validate_every: 250}
