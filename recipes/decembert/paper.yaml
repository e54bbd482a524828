# DeCEMBERT with the sizes and rates of the authors' released code, for 20 epochs of HowTo100M's 1.2 million videos. A
# group is one GPU's 8 videos. Their features are 4096 wide: ResNet-152's 2048 and a 3D ResNeXt's 2048. The backbone
# named here is the nearest that vidlang can run, and stored features of any width are taken.
architecture: decembert
model:
  text_weights: google-bert/bert-base-uncased
  width: 768
  heads: 12
  feedforward_width: 3072
  text_layers: 12
  video_layers: 1
  label_smoothing: 0.1
  frame_dropout: false
  pretrained_match_head: true
video: {backbone: resnet152+r2plus1d_18, size: 224, window: 16, rate: 1, max_frames: 100, long_clips: spread}
data:
  min_window: 3
  max_window: 8
  caption_tokens: 13
  repeats_cut_from: earlier
  centre_frames: rounded_up
  dense_captions: auto
  dense_sampling: pooled
  word_mask_rate: 0.2
  always_mask: true
  mask_task: true
  mlm_on_mismatched: true
  same_video_overlap: true
optimizer: {name: bertadam, max_gradient_norm: 1}
stages:
  pretraining:
    steps: 750000
    global_batch_size: 32
    group_size: 8
    learning_rate: 0.0001
    warmup: 0.01
    objectives: {mlm: 1, match: 1, constrained_attention: 1}
trainer: {workers: 4}
