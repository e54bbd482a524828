# UniVL with the sizes and schedule of the authors' released code: 50 epochs of HowTo100M's 1.2 million videos in
# each stage. A group is their per-GPU micro-batch, so the pool of negatives is theirs on any number of devices.
architecture: univl
model:
  text_weights: google-bert/bert-base-uncased
  width: 768
  heads: 12
  feedforward_width: 3072
  text_layers: 12
  video_layers: 6
  cross_layers: 2
  decoder_layers: 3
video: {backbone: s3d, feature_width: 1024, size: 224, window: 16, rate: 1, max_frames: 64}
data: {bag_size: 3, min_clip_seconds: 5, max_tokens: 48}
optimizer: {name: bertadam, eps: 1.0e-6, weight_decay: 0.01, max_gradient_norm: 1}
stages:
  encoders:
    steps: 31250
    global_batch_size: 1920
    group_size: 15
    learning_rate: 0.0001
    learning_rate_scales: {text_encoder: 0.1}
    objectives: {mil_nce: 1}
  joint:
    steps: 62500
    global_batch_size: 960
    group_size: 2
    learning_rate: 0.0001
    objectives: {mil_nce: 1, mlm: 1, mfm_nce: 1, lr: 1, align: 1}
    data: {text_deletion_rate: 0.15}
trainer: {workers: 4}
