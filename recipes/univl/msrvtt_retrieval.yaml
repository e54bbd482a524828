# The authors' "joint" retrieval on MSR-VTT's 9K split: 5 epochs of its 180,000 captions. A group is one GPU's share.
architecture: univl
task: {name: retrieval, margin: 0.1}
video: {max_frames: 48, long_clips: first}
data: {max_tokens: 48}
optimizer: {name: bertadam}
stages:
  finetune:
    steps: 7031
    global_batch_size: 128
    group_size: 32
    learning_rate: 0.00005
    learning_rate_scales: {text_encoder: 0.1}
    objectives: {embeddings: 1}
