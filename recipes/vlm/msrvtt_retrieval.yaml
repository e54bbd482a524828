# The authors' retrieval on MSR-VTT's 9K split: 10 epochs of its 180,000 captions, with all 256 of a step as negatives.
# Their loss runs from text to video only, and this one both ways.
architecture: vlm
task: {name: retrieval}
video: {max_frames: 32, long_clips: first}
data: {max_tokens: 63}
optimizer: {beta2: 0.98, weight_decay: 0, max_gradient_norm: 2}
stages:
  finetune:
    steps: 7031
    global_batch_size: 256
    group_size: 32
    groups_per_micro_batch: 8
    learning_rate: 0.00005
    warmup: 0.01735  # 122 steps
    decay: none
    objectives: {embeddings: 1}
    global_negatives: [embeddings]
