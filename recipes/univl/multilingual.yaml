# univl/small for captions in any of about 50 languages, Chinese and Japanese among them. Its sentence encoder puts
# translations close together. The word table has 250,000 rows, most of which one language never uses, so it is frozen.
architecture: univl
model:
  text_weights: sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2
  width: 384
  heads: 12
  feedforward_width: 1536
  text_layers: 12
  video_layers: 1
  cross_layers: 1
  decoder_layers: 1
  temperature: 0.1
video: {backbone: resnet18, size: 224, rate: 1, max_frames: 32, long_clips: spread}
data: {bag_size: 1, max_tokens: 40}
optimizer: {weight_decay: 1.0}
stages:
  encoders:
    steps: 200
    global_batch_size: 128
    group_size: 16
    groups_per_micro_batch: 8
    learning_rate: 0.0005
    learning_rate_scales: {text_encoder: 0.1, text_encoder.words: 0}
    objectives: {mil_nce: 1}
    global_negatives: [mil_nce]
  joint:
    steps: 40
    global_batch_size: 128
    group_size: 4
    groups_per_micro_batch: 8
    learning_rate: 0.0005
    learning_rate_scales: {text_encoder: 0.02, text_encoder.words: 0, video_encoder: 0.05}
    objectives: {mil_nce: 4, mlm: 1, mfm_nce: 1, lr: 1, align: 1}
    global_negatives: [mil_nce]
    data: {text_deletion_rate: 0.15}
trainer: {workers: 1, validate_every: 100}
