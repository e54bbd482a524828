architecture: univl
model:
  width: 8
  heads: 2
  feedforward_width: 8
  norm_eps: 1.0e-12
  dropout: 0.0
  attention_dropout: 0.0
  attention_kernel: auto
  head_share: 0.5
  text_weights: null
  counted_words: 4000
  initial_std: 0.07
  text_tower: tower
  train_text_tower: false
  text_tower_precision: fp32
  tower_temperature: 0.02
  query_bank: 4
  share_layers: false
  share_modalities: true
  text_layers: 1
  video_layers: 1
  cross_layers: 1
  decoder_layers: 1
  text_positions: 48
  video_positions: 64
  cross_positions: 112
  cross_video_offset: 48
  temperature: 0.1
data:
  bag_size: 2
  min_clip_seconds: 5.0
  max_tokens: 32
  word_mask_rate: 0.15
  frame_mask_rate: 0.15
  text_deletion_rate: 0.0
video:
  features: auto
  feature_width: null
  backbone: colours
  weights: null
  train_backbone: false
  rate: 1.0
  size: 32
  window: 2
  max_frames: 8
  long_clips: spread
  random_crop: false
  decoder: pyav
  allow_other_extractor: false
optimizer:
  name: adamw
  beta1: 0.9
  beta2: 0.999
  eps: 1.0e-06
  weight_decay: 0.01
  max_gradient_norm: 1.0
  average_decay: 0.5
stages:
  encoders:
    steps: 170
    global_batch_size: 6
    group_size: 2
    learning_rate: 0.01
    objectives:
      mil_nce: 1.0
      tower_nce: 1.0
    groups_per_micro_batch: 3
    global_negatives:
    - mil_nce
    learning_rate_scales: {}
    warmup: 0.1
    decay: linear
    decay_to: 0.0
    tasks: {}
    data: {}
    layer_decay: 1.0
  joint:
    steps: 0
    global_batch_size: 6
    group_size: 2
    learning_rate: 0.01
    objectives:
      mil_nce: 1.0
      mlm: 1.0
      mfm_nce: 1.0
      lr: 1.0
      align: 3.0
      tower_nce: 1.0
    groups_per_micro_batch: 3
    global_negatives: []
    learning_rate_scales: {}
    warmup: 0.1
    decay: linear
    decay_to: 0.0
    tasks: {}
    data:
      text_deletion_rate: 0.15
    layer_decay: 1.0
trainer:
  seed: 0
  steps: 6
  accelerator: cpu
  precision: auto
  strategy: ddp
  zero_stage: 2
  offload: false
  shard_size: null
  activation_checkpointing: false
  compile: null
  cuda_graphs: null
  profile_step: null
  deterministic: false
  workers: 0
  log_every: 1
  validate_every: 100
  max_bad_steps: 25
  max_skip_rate: 0.2
  decode_deadline: 20.0
  records_in_flight: 32
  timeout_seconds: 1800
  outage_seconds: null
  spike_factor: 3.0
  max_rollbacks: 3
  callbacks: []
  logger: []
checkpoint:
  every: 2
  minutes: 30
  keep_last: 3
  keep_best: 1
  keep_every: null
  folder: null
  background: true
wandb:
  mode: disabled
  project: null
  entity: null
  name: null
  group: null
  log_checkpoints: false
added:
  word_mask_rate: 0.15
  frame_mask_rate: 0.15
  sentence_shuffle_rate: 0.15
  frame_shuffle_rate: 0.15
  min_clip_seconds: 5.0
  category_kinds:
  - category
  hard_negatives: 3
task: null
lora:
  rank: 1
  alpha: null
  parts:
  - text_encoder
run:
  format: vidlang-run
  version: 1
  shards: features
  val_shards: null
  init: null
  versions:
    vidlang: 0.1.0
    torch: 2.14.1
    lightning: 2.6.6
    deepspeed: 0.20.3
    numpy: 2.4.6
    av: 18.1.1
    timm: 1.0.32
    transformers: 5.27.1
  checkpoints: run/checkpoints
  stage_steps:
    encoders: 6
  ranks: 1
