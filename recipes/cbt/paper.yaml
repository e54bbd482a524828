# CBT as trained on HowTo100M: S3D and BERT are frozen, and a sequence is 48 features of 1.5 seconds. A group is the
# batch of 128 over the authors' 32 devices. To train the S3D first, see cbt/curriculum.
architecture: cbt
model:
  text_weights: google-bert/bert-base-uncased
  width: 768
  heads: 12
  feedforward_width: 3072
  text_layers: 12
  video_layers: 2
  cross_layers: 1
  video_heads: 4
video: {backbone: s3d, feature_width: 1024, size: 224, window: 30, rate: 0.6667, max_frames: 48}
data: {max_tokens: 128, min_clip_seconds: 72, frame_mask_rate: 0.125}
optimizer: {weight_decay: 0}
stages:
  cross_modal:
    steps: 2000000
    global_batch_size: 128
    group_size: 4
    learning_rate: 0.00001
    learning_rate_scales: {text_encoder: 0}
    warmup: 0
    objectives: {mfm_nce: 1, align: 1}
trainer: {workers: 4}
