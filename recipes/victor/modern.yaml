# victor/small on SigLIP's frozen towers. It retrieves as SigLIP does until the last stage, which adapts the towers'
# embeddings and adds VICTOR's own states to them. Set for a few thousand captioned clips.
architecture: victor
model:
  text_tower: auto
  query_bank: 2048
  text_weights: google/bert_uncased_L-2_H-128_A-2
  width: 128
  heads: 2
  feedforward_width: 512
  text_layers: 2
  decoder_layers: 1
  embedding_width: 128
  temperature: 0.1
  momentum: 0.95
  queue_size: 1024
  vsa_attention: separate
  intra_head: true
video: {backbone: google/siglip-base-patch16-224, size: 224, rate: 1, max_frames: 32, long_clips: spread}
data: {max_tokens: 32}
optimizer: {weight_decay: 0.1}
stages:
  joint:
    steps: 600
    global_batch_size: 64
    group_size: 16
    groups_per_micro_batch: 4
    learning_rate: 0.0005
    # Positions start far fainter than the frames that they are added to, and fom must read them.
    learning_rate_scales: {encoder.bert.placement.positions: 20, frame_order_head: 10, intra_head: 10}
    objectives: {mlm: 1, lr: 1, som: 1, fom: 1, dual_vsa: 1, intra_mfm: 1, inter_mfm: 1}
  towers:
    steps: 160
    global_batch_size: 256
    group_size: 16
    groups_per_micro_batch: 16
    learning_rate: 0.0003
    learning_rate_scales:
      encoder: 0
      towers.from_text: 0.3
      towers.from_video: 0.3
    objectives: {tower_nce: 1}
    global_negatives: [tower_nce]
trainer: {workers: 1, validate_every: 100}
