# Retrieval by embeddings, learned from the captions and from the rankings of the model in `--task.teacher`.
task: {name: retrieval}
stages:
  finetune:
    steps: 2000
    global_batch_size: 128
    group_size: 16
    groups_per_micro_batch: 4
    learning_rate: 0.0005
    objectives: {distil: 1, embeddings: 0.1}
    global_negatives: [distil, embeddings]
trainer: {validate_every: 250}
