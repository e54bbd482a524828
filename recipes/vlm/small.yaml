# VLM for a laptop or one GPU: a two-layer BERT, and frozen ResNet-18 features, stored or made on the fly.
# Set for a few thousand captioned clips. For long narrated videos, raise `--data.clips_per_video`.
# It adds mil_nce under isolated attention, which the paper leaves to fine-tuning, so that a short run can retrieve.
architecture: vlm
model:
  text_weights: google/bert_uncased_L-2_H-128_A-2
  width: 128
  heads: 2
  feedforward_width: 512
  text_layers: 2
  frame_slots: 32
video: {backbone: resnet18, size: 224, rate: 1, max_frames: 32, long_clips: spread}
data: {clips_per_video: 1, max_target_words: 30, max_tokens: 32}
optimizer: {beta2: 0.98, max_gradient_norm: 2}
stages:
  pretrain:
    steps: 500
    global_batch_size: 128
    group_size: 16
    groups_per_micro_batch: 8
    learning_rate: 0.0005
    objectives: {mtm: 1, mil_nce: 1}
    global_negatives: [mil_nce]
trainer: {workers: 1, validate_every: 100}
