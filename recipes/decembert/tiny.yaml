# DeCEMBERT at toy size: trains on any video-caption shards on a CPU and downloads nothing. Its dense captions name
# patches of colour, and are derived as it trains.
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
  dropout: 0
video: {backbone: tiny, train_backbone: true, size: 32, window: 2, rate: 1, max_frames: 8, long_clips: spread}
data: {dense_captions: tiny, dense_captions_per_frame: 3, dense_tokens: 24, max_window: 4, max_tokens: 32}
stages:
  pretraining:
    steps: 600
    global_batch_size: 32
    group_size: 8
    groups_per_pass: 4
    learning_rate: 0.002
    objectives: {mlm: 1, match: 1, constrained_attention: 0.1}
trainer: {workers: 1, validate_every: 200}
