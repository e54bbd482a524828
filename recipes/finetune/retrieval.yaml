# Text-video retrieval by embeddings. A model that has none gets a projection for each side.
task: {name: retrieval}
stages:
  finetune:
    steps: 2000
    global_batch_size: 128
    group_size: 16
    groups_per_micro_batch: 4
    learning_rate: 0.0001
    objectives: {embeddings: 1}
    global_negatives: [embeddings]
    learning_rate_scales: {head: 10}
trainer: {validate_every: 250}
