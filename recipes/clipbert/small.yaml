# ClipBERT for a laptop or one GPU: a two-layer BERT, and a ResNet-18 whose last three stages train. Set for a few
# thousand captioned clips. For still pictures, add `--video.window 1`, or the CNN sees each of them twice.
architecture: clipbert
model:
  text_weights: google/bert_uncased_L-2_H-128_A-2
  width: 128
  heads: 2
  feedforward_width: 512
  text_layers: 2
  cnn: resnet18
  cnn_style: timm
video: {size: 256, window: 2, rate: 1, max_frames: 4}
data: {max_tokens: 32}
optimizer: {beta2: 0.98, weight_decay: 0.001, max_gradient_norm: 5}
stages:
  # A score for pairs gets no gradient until texts and clips that match have like states, which this stage gives them.
  warm_up:
    steps: 500
    global_batch_size: 64
    group_size: 8
    groups_per_micro_batch: 4
    learning_rate: 0.0005
    learning_rate_scales: {cnn: 0.2}
    objectives: {state_nce: 1}
    global_negatives: [state_nce]
  pretrain:
    steps: 1000
    global_batch_size: 32
    group_size: 8
    groups_per_micro_batch: 4
    learning_rate: 0.0003
    learning_rate_scales: {cnn: 0.2}
    objectives: {mlm: 0.3, match: 1, state_nce: 1, hard_align: 1}
    global_negatives: [state_nce]
trainer: {workers: 2, validate_every: 500}
