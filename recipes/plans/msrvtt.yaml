models:
  videobert: videobert/small
  hero: hero/small
  decembert: decembert/small
  vlm: vlm/small
  victor: victor/small
  cbt: cbt/small
  actbert: actbert/small
  univl:
    recipe: univl/small
    overrides:
      model: {text_weights: google/bert_uncased_L-2_H-128_A-2, width: 128, heads: 2, feedforward_width: 512, text_layers: 2}
      stages.encoders.learning_rate_scales.text_encoder: 1
      stages.joint.learning_rate_scales: {text_encoder: 0.1, video_encoder: 0.1}
  clipbert:
    recipe: clipbert/small
    overrides:
      video: {size: 128, window: 1}
      model.frozen_stages: 5
  vatt:
    recipe: vatt/small
    overrides:
      video: {size: 64, window: 1, rate: 1}
      model: {patch_frames: 1, time_positions: 1, space_positions: 4, video_layers: 2}
      stages.contrast: {objectives.audio_nce: 0}
budget: {records: 32000}
overrides: {trainer.workers: 0}
tasks:
  retrieval:
    recipe: finetune/retrieval
    budget: {records: 32000}
    overrides:
      stages.all: {groups_per_pass: 8, learning_rate: 0.001, learning_rate_scales.head: 3}
      trainer.workers: 0
