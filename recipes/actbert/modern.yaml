# actbert/small on SigLIP's frozen towers. It retrieves as SigLIP does until the last stage, which adapts the towers'
# embeddings and adds ActBERT's own states to them. Set for a few thousand captioned clips.
# It also reads the regions and verbs that `extract` stored.
architecture: actbert
model:
  text_tower: auto
  query_bank: 2048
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
video: {backbone: google/siglip-base-patch16-224, size: 224, rate: 1, max_frames: 5, long_clips: spread}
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
  towers:
    steps: 160
    global_batch_size: 256
    group_size: 16
    groups_per_micro_batch: 16
    learning_rate: 0.0003
    learning_rate_scales:
      text_encoder: 0
      action_encoder: 0
      region_encoder: 0
      tangled_blocks: 0
      towers.from_text: 0.3
      towers.from_video: 0.3
    objectives: {tower_nce: 1}
    global_negatives: [tower_nce]
trainer: {workers: 1, validate_every: 500}
