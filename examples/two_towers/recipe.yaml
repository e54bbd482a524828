architecture: two_towers
model: {width: 64, heads: 4, feedforward_width: 128, text_layers: 1, video_layers: 1}
video: {backbone: tiny, train_backbone: true, size: 32, window: 2, max_frames: 8, long_clips: spread}
stages:
  only:
    steps: 200
    global_batch_size: 32
    group_size: 8
    groups_per_micro_batch: 4
    learning_rate: 0.002
    objectives: {mil_nce: 1, mlm: 0.5}
    global_negatives: [mil_nce]
