# hero/small on SigLIP's frozen towers. It retrieves as SigLIP does until the last stage, which adapts the towers'
# embeddings and adds HERO's own states to them. Set for a few thousand captioned clips.
architecture: hero
model:
  text_tower: auto
  query_bank: 2048
  text_weights: google/bert_uncased_L-2_H-128_A-2
  width: 128
  heads: 2
  feedforward_width: 512
  text_layers: 2
  temporal_layers: 1
  hard_negatives_from_step: 200
video: {backbone: google/siglip-base-patch16-224, size: 224, rate: 1, max_frames: 32, long_clips: spread}
data: {clip_seconds: 32, max_tokens: 32}
optimizer: {beta2: 0.98}
stages:
  pretraining:
    steps: 1000
    global_batch_size: 128
    group_size: 16
    groups_per_micro_batch: 8
    learning_rate: 0.0005
    # Positions start far fainter than the frames that they are added to. Few steps train them, or the two heads.
    learning_rate_scales:
      frame_embedding.placement.positions: 30
      temporal_encoder.placement.positions: 30
      order_head: 5
      span_head: 30
    objectives: {mlm: 1, mfm_nce: 1, fom: 1, hinge: 8, span: 0.01}
    tasks: {mlm: 2, mfm_nce: 2, fom: 1, hinge: 4, hinge+span: 1}
    global_negatives: [hinge]
  towers:
    steps: 160
    global_batch_size: 256
    group_size: 16
    groups_per_micro_batch: 16
    learning_rate: 0.0003
    learning_rate_scales:
      cross_modal_encoder: 0
      frame_embedding: 0
      frame_residual: 0
      temporal_encoder: 0
      query_encoder: 0
      towers.from_text: 0.3
      towers.from_video: 0.3
    objectives: {tower_nce: 1}
    global_negatives: [tower_nce]
trainer: {workers: 1, validate_every: 200}
