# The authors' retrieval on YouCook2: 10 epochs of about 10,000 clips, with all 128 of a step as negatives.
# Their loss runs from text to video only, and this one both ways.
architecture: vlm
task: {name: retrieval}
video: {max_frames: 32, long_clips: first}
data: {max_tokens: 63}
optimizer: {beta2: 0.98, weight_decay: 0, max_gradient_norm: 2}
stages:
  finetune:
    steps: 781
    global_batch_size: 128
    group_size: 32
    groups_per_micro_batch: 4
    learning_rate: 0.00005
    warmup: 0.156  # 122 steps
    decay: none
    objectives: {embeddings: 1}
    global_negatives: [embeddings]
