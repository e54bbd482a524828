# ActBERT for a laptop or one GPU: a two-layer BERT, frozen ResNet-18 features as the actions, and the regions and verbs
# that `extract` stored. Sized for a few thousand captioned clips.
architecture: actbert
model:
  text_weights: google/bert_uncased_L-2_H-128_A-2
  width: 128
  heads: 2
  feedforward_width: 512
  region_width: 128
  region_heads: 2
  region_feedforward_width: 128
  tangled_width: 128
  tangled_heads: 2
  text_layers: 2
  action_layers: 1
  region_layers: 1
  tangled_blocks: 1
  action_classes: 100
video: {backbone: resnet18, size: 224, rate: 1, max_frames: 5, long_clips: spread}
data: {regions: auto, actions: auto, action_label: commonest, max_regions: 10, max_tokens: 32}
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
    objectives: {mlm: 0.3, mam: 1, mom: 0.3, match: 1, state_nce: 1, hard_align: 1}
    global_negatives: [state_nce]
trainer: {workers: 1, validate_every: 500}
