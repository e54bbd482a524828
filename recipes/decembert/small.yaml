# DeCEMBERT for a laptop or one GPU: a two-layer BERT, frozen ResNet-18 features, and the dense captions that `extract`
# stored. Sized for a few thousand captioned clips, and not tuned.
architecture: decembert
model:
  text_weights: google/bert_uncased_L-2_H-128_A-2
  width: 128
  heads: 2
  feedforward_width: 512
  projection_width: 256
  text_layers: 2
video: {backbone: resnet18, size: 224, rate: 1, max_frames: 32, long_clips: spread}
data: {dense_captions: auto, dense_frames: 3, dense_captions_per_frame: 3, dense_tokens: 48, max_tokens: 32}
stages:
  pretraining:
    steps: 2000
    global_batch_size: 64
    group_size: 16
    groups_per_micro_batch: 4
    learning_rate: 0.0005
    objectives: {mlm: 1, match: 1, constrained_attention: 1}
trainer: {workers: 1, validate_every: 500}
