# VATT for a laptop or one GPU: narrow transformers on clips of 2 seconds. They learn from scratch, as in the paper.
# A two-layer BERT gives only the tokeniser and the frozen word vectors, in place of word2vec.
architecture: vatt
model:
  text_weights: google/bert_uncased_L-2_H-128_A-2
  word_width: 128
  width: 128
  heads: 2
  feedforward_width: 512
  video_layers: 4
  audio_width: 128
  audio_heads: 2
  audio_feedforward_width: 512
  audio_layers: 2
  text_width: 128
  text_heads: 2
  text_feedforward_width: 512
  text_layers: 2
  time_positions: 2
  space_positions: 7
  audio_positions: 250
  text_positions: 30
  audio_space_width: 128
  text_space_width: 64
video: {size: 112, window: 8, rate: 0.5, random_crop: true, max_frames: 4, long_clips: spread}
data: {captions_per_clip: 4, max_tokens: 32, sample_rate: 16000, colour_strength: 0.25}
stages:
  contrast:
    steps: 1000
    global_batch_size: 128
    group_size: 16
    groups_per_micro_batch: 8
    learning_rate: 0.0005
    decay: cosine
    objectives: {audio_nce: 0.5, mil_nce: 0.5}
    global_negatives: [audio_nce, mil_nce]
trainer: {workers: 2, validate_every: 100}
