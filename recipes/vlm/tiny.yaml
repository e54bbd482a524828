# VLM at toy size: trains on any video-caption shards on a CPU and downloads nothing. The vocabulary is counted from
# the captions. Without stored features, a three-layer convolutional network learns along with the model.
# It adds mil_nce under isolated attention, which the paper leaves to fine-tuning, so that a short run can retrieve.
architecture: vlm
model:
  width: 64
  heads: 4
  feedforward_width: 128
  text_layers: 2
  text_positions: 48
  frame_slots: 8
video: {backbone: tiny, train_backbone: true, size: 32, window: 2, rate: 1, max_frames: 8, long_clips: spread}
data: {clips_per_video: 1, max_target_words: 30, max_tokens: 32}
optimizer: {beta2: 0.98, max_gradient_norm: 2}
stages:
  pretrain:
    steps: 250
    global_batch_size: 32
    group_size: 8
    groups_per_micro_batch: 4
    learning_rate: 0.002
    objectives: {mtm: 1, mil_nce: 1}
    global_negatives: [mil_nce]
trainer: {workers: 1, validate_every: 100}
