# vlm/small on SigLIP's frozen towers. It retrieves as SigLIP does until the last stage, which adapts the towers'
# embeddings and adds VLM's own states to them. Set for a few thousand captioned clips.
architecture: vlm
model:
  text_tower: auto
  query_bank: 2048
  text_weights: google/bert_uncased_L-2_H-128_A-2
  width: 128
  heads: 2
  feedforward_width: 512
  text_layers: 2
  frame_slots: 32
video: {backbone: google/siglip-base-patch16-224, size: 224, rate: 1, max_frames: 32, long_clips: spread}
data: {clips_per_video: 1, max_target_words: 30, max_tokens: 32}
optimizer: {beta2: 0.98, max_gradient_norm: 2}
stages:
  pretrain:
    steps: 500
    global_batch_size: 128
    group_size: 16
    groups_per_micro_batch: 8
    learning_rate: 0.0005
    objectives: {mtm: 1, mil_nce: 1}
    global_negatives: [mil_nce]
  towers:
    steps: 160
    global_batch_size: 256
    group_size: 16
    groups_per_micro_batch: 16
    learning_rate: 0.0003
    learning_rate_scales:
      bert: 0
      video_mlp: 0
      towers.from_text: 0.3
      towers.from_video: 0.3
    objectives: {tower_nce: 1}
    global_negatives: [tower_nce]
trainer: {workers: 1, validate_every: 100}
