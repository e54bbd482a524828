# VideoBERT with the published sizes and schedule: BERT-large, and 20,736 visual words over S3D features of 1.5
# seconds. Fit those once with `vidlang vocabulary`, and name the file in model.visual_vocabulary.
architecture: videobert
model:
  text_weights: google-bert/bert-large-uncased
  width: 1024
  heads: 16
  feedforward_width: 4096
  text_layers: 24
  tree_levels: 4
  tree_branches: 12
video: {backbone: s3d, feature_width: 1024, size: 224, window: 30, rate: 0.6667, max_frames: 64}
data: {max_tokens: 64, max_stride: 5}
optimizer: {weight_decay: 0}
stages:
  joint:
    steps: 500000
    global_batch_size: 128
    group_size: 8
    learning_rate: 0.00001
    learning_rate_scales: {text_encoder.words: 0}
    warmup: 0
    objectives: {mlm: 1, mfm_ce: 1, match: 1}
trainer: {workers: 4}
