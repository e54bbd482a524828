# The ten small recipes on MSR-VTT's key frames, as docs/msrvtt.md describes. All start from the same two-layer BERT,
# see as many records, and are fine-tuned to retrieve by embeddings. All but VATT see video through one frozen ResNet-18.
# Without bf16 instructions, leave out both `precision` keys.
models:
  clipbert:
    recipe: clipbert/small
    # The frames are 96 pixels wide. Pre-training reads one of a clip, and scoring reads all four.
    overrides:
      video: {size: 128, window: 1, max_frames: 1}
      model.frozen_stages: 5
      stages.all: {learning_rate: 0.001, global_batch_size: 64, groups_per_micro_batch: 8}
      stages.pretrain.steps: 500
    tasks:
      retrieval: {overrides: {task.clip_seconds: 0.9, video.max_frames: 4}}
  univl:
    recipe: univl/small
    overrides:
      model: {text_weights: google/bert_uncased_L-2_H-128_A-2, width: 128, heads: 2, feedforward_width: 512, text_layers: 2}
      model.temperature: 0.12
      optimizer.weight_decay: 0.1
      stages.encoders: {learning_rate: 0.002, learning_rate_scales.text_encoder: 1}
      stages.joint: {steps: 320, learning_rate: 0.002, learning_rate_scales: {text_encoder: 0.2, video_encoder: 0.1, word_head: 1}}
    tasks:
      retrieval: {overrides: {stages.all.learning_rate: 0.002, optimizer.weight_decay: 0.1}}
  vatt:
    recipe: vatt/small
    # Key frames have neither motion nor sound, so a clip is one frame.
    overrides:
      video: {size: 64, window: 1, rate: 1}
      model: {patch_frames: 1, time_positions: 1, space_positions: 4, video_layers: 2, text_layers: 1, temperature: 0.15}
      data: {drop_token_rate: 0.25, colour_rate: 0}
      stages.contrast: {objectives.audio_nce: 0, learning_rate: 0.001}
    tasks:
      retrieval: {overrides: {task.clip_seconds: 0.9}}
  videobert:
    recipe: videobert/small
    # With only 10,000 frames, a flat vocabulary loses less than a tree, and words that learn freely memorise clips.
    overrides:
      model: {tree_levels: 1, tree_branches: 2048}
      stages.all.learning_rate_scales.text_encoder.words: 0.1
    tasks:
      retrieval: {overrides: {stages.all.learning_rate_scales.text_encoder.words: 0.1}}
  hero: hero/small
  decembert: decembert/small
  vlm: vlm/small
  victor: victor/small
  cbt: cbt/small
  actbert: actbert/small
seeds: [0, 1, 2]
budget: {records: 32000}
overrides: {trainer.workers: 0, trainer.precision: bf16}
tasks:
  retrieval:
    recipe: finetune/retrieval
    budget: {records: 32000}
    overrides:
      stages.all: {groups_per_micro_batch: 8, learning_rate: 0.001, learning_rate_scales.head: 3}
      trainer: {workers: 0, precision: bf16}
