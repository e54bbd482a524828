# videobert/small on SigLIP's frozen towers. It retrieves as SigLIP does until the last stage, which adapts the towers'
# embeddings and adds VideoBERT's own states to them. Set for a few thousand captioned clips.
architecture: videobert
model:
  text_tower: auto
  query_bank: 2048
  text_weights: google/bert_uncased_L-2_H-128_A-2
  width: 128
  heads: 2
  feedforward_width: 512
  text_layers: 2
  tree_levels: 3
  tree_branches: 12
  fit_rows: 50000
video: {backbone: google/siglip-base-patch16-224, size: 224, rate: 1, max_frames: 32, long_clips: spread}
data: {max_tokens: 32, max_stride: 2}
optimizer: {weight_decay: 0.1}
stages:
  # A score for pairs gets no gradient until texts and clips that match have like states, which this stage gives them.
  warm_up:
    steps: 300
    global_batch_size: 128
    group_size: 16
    groups_per_micro_batch: 8
    learning_rate: 0.001
    objectives: {state_nce: 1}
    global_negatives: [state_nce]
  joint:
    steps: 500
    global_batch_size: 64
    group_size: 16
    groups_per_micro_batch: 4
    learning_rate: 0.0005
    objectives: {mlm: 0.3, mfm_ce: 0.3, match: 1, state_nce: 1, hard_align: 1}
    global_negatives: [state_nce]
  towers:
    steps: 160
    global_batch_size: 256
    group_size: 16
    groups_per_micro_batch: 16
    learning_rate: 0.0003
    learning_rate_scales:
      text_encoder: 0
      towers.from_text: 0.3
      towers.from_video: 0.3
    objectives: {tower_nce: 1}
    global_negatives: [tower_nce]
trainer: {workers: 1, validate_every: 250}
