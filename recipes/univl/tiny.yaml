# UniVL at toy size: trains on any video-caption shards on a CPU and downloads nothing. The vocabulary is counted
# from the captions. Without stored features, a three-layer convolutional network learns along with the model.
architecture: univl
model:
  width: 64
  heads: 4
  feedforward_width: 128
  text_layers: 1
  video_layers: 1
  cross_layers: 1
  decoder_layers: 1
  text_positions: 48
  video_positions: 64
  cross_positions: 112
  temperature: 0.1
  initial_std: 0.07  # BERT's 0.02 suits a width of 768. Here the cross encoder would start too flat to learn `align`.
video: {backbone: tiny, train_backbone: true, size: 32, window: 2, rate: 1, max_frames: 8, long_clips: spread}
data: {bag_size: 2, max_tokens: 32}
stages:
  encoders:
    steps: 170
    global_batch_size: 32
    group_size: 8
    groups_per_micro_batch: 4
    learning_rate: 0.002
    objectives: {mil_nce: 1}
    global_negatives: [mil_nce]
  joint:
    steps: 170
    global_batch_size: 16
    group_size: 4
    groups_per_micro_batch: 4
    learning_rate: 0.0015
    objectives: {mil_nce: 1, mlm: 1, mfm_nce: 1, lr: 1, align: 3}
    data: {text_deletion_rate: 0.15}
trainer: {workers: 1, validate_every: 100}
