# VATT with the sizes and schedule of the authors' released code: Medium for video, Base for audio and Small for text,
# on clips of 3.2 seconds. A group is one TPU core's share of the batch; negatives and batch norm span the whole step.
# Add `--model.word_vectors FILE` for frozen word2vec vectors, as in the paper. Without it they are learned.
# `--model.variant agnostic` shares the Medium transformer among all three modalities.
architecture: vatt
model:
  variant: specific
  width: 1024
  heads: 16
  feedforward_width: 4096
  video_layers: 12
  audio_width: 768
  audio_heads: 12
  audio_feedforward_width: 3072
  audio_layers: 12
  text_width: 512
  text_heads: 8
  text_feedforward_width: 2048
  text_layers: 6
  text_form: authors
  inner_dropout: true
  initialisation: keras
  position_resizing: spline
  normalise_clips: false
  delete_punctuation: true
video: {size: 224, window: 32, rate: 0.3125, random_crop: true, max_frames: 4, long_clips: spread}
data:
  captions_per_clip: 5
  max_tokens: 18
  sample_rate: 48000
  drop_token_rate: 0.5
  smallest_crop: 1
  stretch_rate: 0.8
  flip_rate: 0.5
  relative_noise: true
optimizer: {eps: 1.0e-7, weight_decay: 0, max_gradient_norm: 0}
stages:
  contrast:
    steps: 500000
    global_batch_size: 2048
    group_size: 8
    learning_rate: 0.0001
    warmup: 0.01
    decay: cosine
    decay_to: 0.5
    objectives: {audio_nce: 0.5, mil_nce: 0.5}
    global_negatives: [audio_nce, mil_nce]
trainer: {workers: 8}
