# What pre-training is worth: the eight models that read stored features, with and without it, fine-tuned on a tenth of
# MSR-VTT's training clips. The pre-training is that of the plan `msrvtt`. docs/msrvtt.md makes the folder `tenth`.
models:
  univl:
    recipe: univl/small
    overrides:
      model: {text_weights: google/bert_uncased_L-2_H-128_A-2, width: 128, heads: 2, feedforward_width: 512, text_layers: 2}
      model.temperature: 0.12
      optimizer.weight_decay: 0.1
      stages.encoders: {learning_rate: 0.002, learning_rate_scales.text_encoder: 1}
      stages.joint: {steps: 320, learning_rate: 0.002, learning_rate_scales: {text_encoder: 0.2, video_encoder: 0.1, word_head: 1}}
  videobert:
    recipe: videobert/small
    overrides:
      model: {tree_levels: 1, tree_branches: 2048}
      stages.all.learning_rate_scales.text_encoder.words: 0.1
  vlm: vlm/small
  hero: hero/small
  victor: victor/small
  decembert: decembert/small
  cbt: cbt/small
  actbert: actbert/small
controls: [no_pretraining]
seeds: [0, 1, 2]
budget: {records: 32000}
overrides: {trainer.workers: 0, trainer.precision: bf16}
tasks:
  retrieval:
    recipe: finetune/retrieval
    data: &tenth {shards: tenth}
    budget: {steps: 40}
    overrides: &tuning
      stages.all: {global_batch_size: 64, groups_per_micro_batch: 8, learning_rate: 0.0005}
      trainer: {workers: 0, precision: bf16}
  classification:
    recipe: finetune/classification
    data: *tenth
    budget: {steps: 30}
    overrides:
      stages.all: {groups_per_micro_batch: 8, learning_rate: 0.00001, learning_rate_scales.head: 1000}
      trainer: {workers: 0, precision: bf16}
  captioning: {recipe: finetune/captioning, data: *tenth, budget: {steps: 80}, overrides: *tuning, settings: {beams: 2}}
