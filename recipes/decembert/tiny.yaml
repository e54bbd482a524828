# DeCEMBERT at toy size: trains on any video-caption shards on a CPU and downloads nothing. Its dense captions name
# patches of colour, and are derived as it trains. Without stored features it reads simple colour statistics.
architecture: decembert
model:
  width: 64
  heads: 4
  feedforward_width: 128
  projection_width: 64
  text_layers: 2
  text_positions: 128
  video_positions: 64
  attention_normalisation: sum
  initial_std: 0.15  # BERT's 0.02 suits a width of 768. Here its attention would start too flat to learn a match.
  dropout: 0
video: {backbone: colours, size: 32, window: 2, rate: 1, max_frames: 8, long_clips: spread}
data: {dense_captions: tiny, dense_captions_per_frame: 3, dense_tokens: 12, max_window: 4, max_tokens: 32}
stages:
  warm_up:
    steps: 150
    global_batch_size: 32
    group_size: 8
    groups_per_micro_batch: 4
    learning_rate: 0.001
    objectives: {state_nce: 1}
    global_negatives: [state_nce]
  pretraining:
    steps: 900
    global_batch_size: 16
    group_size: 4
    groups_per_micro_batch: 4
    learning_rate: 0.0007
    objectives: {mlm: 0.3, match: 1, constrained_attention: 0.03, hard_align: 1, state_nce: 1}
trainer: {workers: 1, validate_every: 200}
