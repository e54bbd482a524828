# CBT at toy size: trains on any video-caption shards on a CPU and downloads nothing. So its text encoder starts
# random and learns, where the paper's is frozen, and without stored features it reads simple colour statistics.
architecture: cbt
model:
  width: 64
  heads: 4
  feedforward_width: 128
  text_layers: 1
  video_layers: 1
  cross_layers: 1
  text_positions: 48
  initial_std: 0.125  # BERT's 0.02 suits a width of 768. Here its attention would start too flat to learn a match.
  dropout: 0
video: {backbone: colours, size: 32, window: 2, rate: 1, max_frames: 8, long_clips: spread}
data: {max_tokens: 32, min_clip_seconds: 6}
stages:
  cross_modal:
    steps: 400
    global_batch_size: 32
    group_size: 8
    groups_per_micro_batch: 4
    learning_rate: 0.001
    objectives: {mfm_nce: 0.2, align: 1}
trainer: {workers: 1, validate_every: 100}
