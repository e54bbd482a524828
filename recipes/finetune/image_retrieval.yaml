# VICTOR's retrieval of a video from its cover. Name the covers' shards with --task.pictures.
task: {name: image_retrieval}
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
