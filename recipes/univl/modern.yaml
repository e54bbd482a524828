# UniVL with a two-layer BERT, on SigLIP's frozen towers. It retrieves as SigLIP does until the last stage, which adapts
# the towers' embeddings and adds UniVL's own states to them. Set for a few thousand captioned clips.
architecture: univl
model:
  text_tower: auto
  query_bank: 2048
  text_weights: google/bert_uncased_L-2_H-128_A-2
  width: 128
  heads: 2
  feedforward_width: 512
  text_layers: 2
  video_layers: 1
  cross_layers: 1
  decoder_layers: 1
  temperature: 0.1
  cross_from_text: true  # A random cross encoder's attention is too even to learn a match in a short run.
video: {backbone: google/siglip-base-patch16-224, size: 224, rate: 1, max_frames: 32, long_clips: spread}
data: {bag_size: 1, max_tokens: 32}
optimizer: {weight_decay: 0.1}
stages:
  encoders:
    steps: 160
    global_batch_size: 128
    group_size: 16
    groups_per_micro_batch: 8
    learning_rate: 0.001
    objectives: {mil_nce: 1}
    global_negatives: [mil_nce]
  joint:
    steps: 160
    global_batch_size: 64
    group_size: 16
    groups_per_micro_batch: 4
    learning_rate: 0.001
    learning_rate_scales: {text_encoder: 0.3, video_encoder: 0.3}
    objectives: {mil_nce: 2, mlm: 0.5, mfm_nce: 0.2, lr: 1, hard_align: 1}
    global_negatives: [mil_nce]
    data: {text_deletion_rate: 0.15}
  towers:
    steps: 160
    global_batch_size: 256
    group_size: 16
    groups_per_micro_batch: 16
    learning_rate: 0.0003
    learning_rate_scales:
      text_encoder: 0
      video_encoder: 0
      towers.from_text: 0.3
      towers.from_video: 0.3
    objectives: {tower_nce: 1}
    global_negatives: [tower_nce]
trainer: {workers: 1, validate_every: 100}
