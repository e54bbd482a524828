# ActBERT with the sizes of PaddleVideo's implementation. The authors released no schedule: the rate is the paper's as
# recalled, and the steps and batch are ours. Adam has no warm-up or clipping, as in PaddleVideo's sample configuration.
# Their action features are 2048 wide, from a 3D CNN trained on mined verbs, and their regions come from a Visual Genome
# detector. Stored features and regions of any width are taken.
architecture: actbert
model:
  text_weights: google-bert/bert-base-uncased
  width: 768
  heads: 12
  feedforward_width: 3072
  text_layers: 12
  action_layers: 3
  region_layers: 2
  tangled_blocks: 2
  action_classes: 700
video: {backbone: r2plus1d_18, size: 112, window: 16, rate: 1, max_frames: 5, long_clips: spread}
data: {regions: auto, actions: auto, max_regions: 36, global_region: all, max_tokens: 36, mlm_on_mismatched: true}
optimizer: {eps: 1.0e-8, weight_decay: 0, max_gradient_norm: 0}
stages:
  pretraining:
    steps: 500000
    global_batch_size: 32
    group_size: 8
    learning_rate: 0.00001
    warmup: 0
    decay: none
    objectives: {mlm: 1, mam: 1, mom: 1, match: 1}
trainer: {workers: 4}
