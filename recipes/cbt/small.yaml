# CBT for a laptop or one GPU: a two-layer BERT, and frozen ResNet-18 features, stored or made on the fly. So small
# a BERT learns slowly here, where the paper's is frozen.
architecture: cbt
model:
  text_weights: google/bert_uncased_L-2_H-128_A-2
  width: 128
  heads: 2
  feedforward_width: 512
  text_layers: 2
  video_layers: 1
  cross_layers: 1
video: {backbone: resnet18, size: 224, rate: 1, max_frames: 32, long_clips: spread}
data: {max_tokens: 32, min_clip_seconds: 10}
optimizer: {weight_decay: 0.1}
stages:
  cross_modal:
    steps: 800
    global_batch_size: 64
    group_size: 16
    groups_per_micro_batch: 4
    learning_rate: 0.001
    learning_rate_scales: {text_encoder: 0.3}
    objectives: {mfm_nce: 0.2, align: 1}
trainer: {workers: 1, validate_every: 200}
