# The control for the small recipes: a two-layer BERT and the mean of frozen ResNet-18 features, each with a linear map.
architecture: dual_encoder
model:
  text_weights: google/bert_uncased_L-2_H-128_A-2
  width: 128
  heads: 2
  feedforward_width: 512
  text_layers: 2
  text_positions: 48
video: {backbone: resnet18, size: 224, rate: 1, max_frames: 32, long_clips: spread}
data: {max_tokens: 32}
stages:
  contrast:
    steps: 250
    global_batch_size: 128
    group_size: 16
    groups_per_micro_batch: 8
    learning_rate: 0.001
    objectives: {state_nce: 1}
    global_negatives: [state_nce]
trainer: {workers: 1, validate_every: 100}
