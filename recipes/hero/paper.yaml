# HERO with the sizes and schedule of the authors' released TV recipe. A group is their per-GPU micro-batch.
# Their features are 4352 wide: ResNet-152's 2048 and SlowFast's 2304, one every 1.5 s. vidlang cannot run SlowFast.
# The backbone named here is the nearest that it can run, and is 2560 wide: to use it, add `--video.feature_width 2560`.
architecture: hero
model:
  text_weights: FacebookAI/roberta-base
  width: 768
  heads: 12
  feedforward_width: 3072
  text_layers: 6
  temporal_layers: 3
  hard_negatives_from_step: 20000
video: {backbone: resnet152+r2plus1d_18, feature_width: 4352, size: 224, window: 16, rate: 0.666666, max_frames: 100}
data: {clip_seconds: 150, max_tokens: 62, queries: 5}
optimizer: {name: adamw, beta2: 0.98, weight_decay: 0.01, max_gradient_norm: 1}
stages:
  pretraining:
    steps: 100000
    global_batch_size: 1024
    group_size: 32
    learning_rate: 0.00003
    warmup: 0.1
    objectives: {mlm: 1, mfm_nce: 1, mfm_regression: 0, fom: 1, hinge: 8, span: 0.01}
    # Matching has two shares in seven, and a fifth of its steps add the span loss.
    tasks: {mlm: 2, mfm_nce: 2, mfm_regression: 0, fom: 1, hinge: 1.6, hinge+span: 0.4}
    global_negatives: [hinge]
trainer: {workers: 4}
