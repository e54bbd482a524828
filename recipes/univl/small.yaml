# UniVL for a laptop or one GPU: a six-layer sentence encoder, and frozen ResNet-18 features, stored or made on the fly.
# Set for a few thousand captioned clips. For narration, which often describes a neighbouring moment, add
# `--data.bag_size 3`; for a much longer run, lower the weight decay.
architecture: univl
model:
  text_weights: sentence-transformers/all-MiniLM-L6-v2
  width: 384
  heads: 12
  feedforward_width: 1536
  text_layers: 6
  video_layers: 1
  cross_layers: 1
  decoder_layers: 1
  temperature: 0.1
  cross_from_text: true  # A random cross encoder's attention is too even to learn a match in a short run.
video: {backbone: resnet18, size: 224, rate: 1, max_frames: 32, long_clips: spread}
data: {bag_size: 1, max_tokens: 32}
optimizer: {weight_decay: 1.0}
stages:
  encoders:
    steps: 200
    global_batch_size: 128
    group_size: 16
    groups_per_micro_batch: 8
    learning_rate: 0.0005
    learning_rate_scales: {text_encoder: 0.2}
    objectives: {mil_nce: 1}
    global_negatives: [mil_nce]
  joint:
    steps: 160
    global_batch_size: 64
    group_size: 8
    groups_per_micro_batch: 8
    learning_rate: 0.0005
    # The new parts learn at the full rate, and the two encoders keep what the first stage taught them.
    # A sentence encoder comes without a head for words, so that one must learn fast.
    learning_rate_scales: {text_encoder: 0.1, video_encoder: 0.05, word_head: 10}
    objectives: {mil_nce: 4, mlm: 1, mfm_nce: 1, lr: 1, align: 1, hard_align: 1}
    global_negatives: [mil_nce]
    data: {text_deletion_rate: 0.15}
trainer: {workers: 1, validate_every: 100}
