# CBT with no labelled weights on the video side, straight from video shards. A random S3D learns to tell rotations;
# its last block is then tuned with the visual transformer; then it is frozen, and the run goes on as cbt/paper.
# The first two stages' lengths and rates are our choice.
architecture: cbt
model:
  text_weights: google-bert/bert-base-uncased
video:
  {features: none, backbone: s3d, weights: random, train_backbone: true, size: 112, window: 16, rate: 0.6667,
   max_frames: 48, random_crop: true}
optimizer: {weight_decay: 0}
stages:
  rotation:
    steps: 100000
    global_batch_size: 128
    group_size: 4
    groups_per_micro_batch: 8
    learning_rate: 0.0001
    objectives: {rotation: 1}
  visual:
    steps: 100000
    global_batch_size: 128
    group_size: 4
    learning_rate: 0.00001
    learning_rate_scales: {backbone: 0, backbone.network.0.15: 1}
    objectives: {mfm_nce: 1}
  cross_modal:
    steps: 2000000
    global_batch_size: 128
    group_size: 4
    learning_rate: 0.00001
    learning_rate_scales: {backbone: 0, text_encoder: 0}
    warmup: 0
    objectives: {mfm_nce: 1, align: 1}
trainer: {workers: 4}
