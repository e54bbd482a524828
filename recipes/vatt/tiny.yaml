# VATT at toy size: trains on any video shards on a CPU and downloads nothing. A clip is 1 second: 4 frames of 32
# pixels, and sound at 4 kHz. The vocabulary is counted from the captions and its vectors are learned. Colours are left
# alone, since the demo's captions name them.
architecture: vatt
model:
  width: 64
  heads: 4
  feedforward_width: 128
  video_layers: 2
  audio_width: 32
  audio_heads: 2
  audio_feedforward_width: 128
  audio_layers: 2
  text_width: 32
  text_heads: 2
  text_feedforward_width: 64
  text_layers: 2
  patch_frames: 2
  patch_size: 8
  patch_samples: 125
  time_positions: 2
  space_positions: 4
  audio_positions: 32
  counted_words: 4000
  word_width: 32
  audio_space_width: 64
  text_space_width: 32
  dropout: 0
video: {size: 32, window: 4, rate: 1, random_crop: true, max_frames: 4, long_clips: spread}
data: {captions_per_clip: 2, sample_rate: 4000, colour_rate: 0}
stages:
  contrast:
    steps: 450
    global_batch_size: 32
    group_size: 8
    groups_per_micro_batch: 4
    learning_rate: 0.003
    objectives: {audio_nce: 0.5, mil_nce: 0.5}
    global_negatives: [audio_nce, mil_nce]
trainer: {workers: 1, validate_every: 100}
