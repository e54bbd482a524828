# VLM with the sizes and schedule of the authors' released code: 15 epochs of HowTo100M's 1.2 million videos, which
# stop early in a linear decay over a nominal million steps. A group is one GPU's 8 videos, or 256 clips.
# The authors' features are 512 wide, from an S3D trained on HowTo100M; stored features of any width are taken.
architecture: vlm
model:
  text_weights: google-bert/bert-base-uncased
  width: 768
  heads: 12
  feedforward_width: 3072
  text_layers: 12
  frame_slots: 32
video: {backbone: s3d, size: 224, window: 16, rate: 1, max_frames: 32}
data: {clips_per_video: 32, min_target_words: 8, max_target_words: 64, max_tokens: 63}
optimizer: {beta2: 0.98, weight_decay: 0, max_gradient_norm: 2}
stages:
  pretrain:
    steps: 281250
    global_batch_size: 64
    group_size: 8
    learning_rate: 0.00005
    warmup: 0.003555  # 1,000 steps
    decay_to: 0.72
    objectives: {mtm: 1}
trainer: {workers: 4}
