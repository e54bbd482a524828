# The authors' retrieval on MSR-VTT's 7K split: 20 epochs of its 140,000 captions, with 8 clips of 2 frames. They take 16
# videos a GPU; 4 GPUs is our choice. A group of 2 gives each video one negative caption.
# They classify each pair, and this ranks the two.
architecture: clipbert
task: {name: retrieval}
video: {size: 448, window: 2, rate: 1, max_frames: 8}
data: {max_tokens: 20}
optimizer: {beta2: 0.98, weight_decay: 0.001, max_gradient_norm: 5}
stages:
  finetune:
    steps: 43750
    global_batch_size: 64
    group_size: 2
    groups_per_micro_batch: 8
    learning_rate: 0.00005
    objectives: {pairs: 1}
