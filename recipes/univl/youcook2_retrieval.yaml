# The authors' "joint" retrieval on YouCook2: 5 epochs of about 10,000 clips. A group is one GPU's share.
architecture: univl
task: {name: retrieval, margin: 0.1}
video: {max_frames: 48, long_clips: first}
data: {max_tokens: 48}
optimizer: {name: bertadam}
stages:
  finetune:
    steps: 1562
    global_batch_size: 32
    group_size: 8
    learning_rate: 0.00003
    learning_rate_scales: {text_encoder: 0.1}
    objectives: {embeddings: 1}
