# HERO at toy size: trains on any video-caption shards on a CPU and downloads nothing. The vocabulary is counted from
# the captions. Without stored features, a three-layer convolutional network learns along with the model. So that a
# short run learns, matching gets more of the steps than in the paper, and more frames are shuffled.
architecture: hero
model:
  width: 64
  heads: 4
  feedforward_width: 128
  text_layers: 1
  temporal_layers: 1
  text_positions: 32
  query_positions: 32
  subtitle_frame_positions: 16
  temporal_positions: 16
  order_classes: 16
  dropout: 0
  margin: 0.2
  hard_negatives_from_step: 250
  hard_negatives: 4
video: {backbone: tiny, train_backbone: true, size: 32, window: 2, rate: 2, max_frames: 16, long_clips: spread}
data: {clip_seconds: 16, max_tokens: 32, queries: 2, frame_shuffle_rate: 0.8}
optimizer: {beta2: 0.98}
stages:
  pretraining:
    steps: 700
    global_batch_size: 16
    group_size: 4
    groups_per_micro_batch: 4
    learning_rate: 0.002
    objectives: {mlm: 1, mfm_nce: 1, fom: 1, hinge: 8, span: 0.1}
    tasks: {mlm: 1, mfm_nce: 1, fom: 2, hinge: 3, hinge+span: 1}
    global_negatives: [hinge]
trainer: {workers: 1, validate_every: 250}
