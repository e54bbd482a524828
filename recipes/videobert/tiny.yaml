# VideoBERT at toy size: trains on any video-caption shards on a CPU and downloads nothing. Its 216 visual words are
# fitted before the first step, to the stored features or else to simple colour statistics.
architecture: videobert
model:
  width: 64
  heads: 4
  feedforward_width: 128
  text_layers: 2
  text_positions: 48
  tree_levels: 3
  tree_branches: 6
  fit_rows: 4000
  initial_std: 0.125  # BERT's 0.02 suits a width of 768. Here its attention would start too flat to learn a match.
  dropout: 0
video: {backbone: colours, size: 32, window: 2, rate: 1, max_frames: 8, long_clips: spread}
data: {max_tokens: 32, max_stride: 1}
stages:
  warm_up:
    steps: 100
    global_batch_size: 32
    group_size: 8
    groups_per_micro_batch: 4
    learning_rate: 0.001
    objectives: {state_nce: 1}
    global_negatives: [state_nce]
  joint:
    steps: 400
    global_batch_size: 32
    group_size: 8
    groups_per_micro_batch: 4
    learning_rate: 0.001
    objectives: {mlm: 0.3, mfm_ce: 0.3, match: 1, hard_align: 1, state_nce: 1}
trainer: {workers: 1, validate_every: 200}
