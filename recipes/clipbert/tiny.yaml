# ClipBERT at toy size: trains on any shards of captioned videos or pictures on a CPU and downloads nothing. The
# vocabulary is counted from the captions. Three convolutions that start random stand in for the ResNet, and their
# grid has four cells, all of which are kept.
architecture: clipbert
model:
  width: 48
  heads: 4
  feedforward_width: 96
  text_layers: 2
  text_positions: 32
  grid_rows: 16
  grid_columns: 16
  cnn: tiny
  initial_std: 0.2  # BERT's 0.02 suits a width of 768. Here its attention would start too flat to learn a match.
  dropout: 0
video: {size: 32, window: 2, rate: 1, max_frames: 3}
data: {captions_per_video: 4, max_tokens: 32}
optimizer: {beta2: 0.98, weight_decay: 0.001}
stages:
  warm_up:
    steps: 150
    global_batch_size: 32
    group_size: 8
    groups_per_micro_batch: 4
    learning_rate: 0.001
    objectives: {state_nce: 1}
    global_negatives: [state_nce]
  pretrain:
    steps: 800
    global_batch_size: 16
    group_size: 4
    groups_per_micro_batch: 4
    learning_rate: 0.001
    objectives: {mlm: 1, match: 1, hard_align: 1, state_nce: 1}
trainer: {workers: 1, validate_every: 200}
