# DeCEMBERT for a laptop or one GPU: a two-layer BERT, frozen ResNet-18 features, and the dense captions that `extract`
# stored. Sized for a few thousand captioned clips.
architecture: decembert
model:
  text_weights: google/bert_uncased_L-2_H-128_A-2
  width: 128
  heads: 2
  feedforward_width: 512
  projection_width: 256
  text_layers: 2
  attention_normalisation: sum  # Under the paper's softmax the loss can hardly fall below chance.
video: {backbone: resnet18, size: 224, rate: 1, max_frames: 32, long_clips: spread}
data: {dense_captions: auto, dense_frames: 3, dense_captions_per_frame: 3, dense_tokens: 48, max_tokens: 32}
stages:
  # A score for pairs gets no gradient until texts and clips that match have like states, which this stage gives them.
  warm_up:
    steps: 600
    global_batch_size: 128
    group_size: 16
    groups_per_micro_batch: 8
    learning_rate: 0.001
    objectives: {state_nce: 1}
    global_negatives: [state_nce]
  pretraining:
    steps: 800
    global_batch_size: 64
    group_size: 16
    groups_per_micro_batch: 4
    learning_rate: 0.0005
    objectives: {mlm: 0.3, match: 1, constrained_attention: 0.1, state_nce: 1, hard_align: 1}
    global_negatives: [state_nce]
trainer: {workers: 1, validate_every: 500}
