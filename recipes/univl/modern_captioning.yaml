# A UniVL captioner on SigLIP's frozen image tower, which needs no `--init`. Its vocabulary is counted from the captions,
# which makes a step cheap. Set for a few thousand captioned clips.
architecture: univl
task: {name: captioning, label_smoothing: 0.1, beams: 3}
model:
  counted_words: 3000
  width: 256
  heads: 4
  feedforward_width: 512
  text_layers: 1
  video_layers: 1
  cross_layers: 1
  decoder_layers: 2
  initial_std: 0.04
video: {backbone: google/siglip-base-patch16-224, size: 224, rate: 1, max_frames: 32, long_clips: spread}
data: {max_tokens: 32}
optimizer: {weight_decay: 0.1}
stages:
  finetune:
    steps: 2400
    global_batch_size: 64
    group_size: 8
    groups_per_micro_batch: 8
    learning_rate: 0.001
    objectives: {words: 1}
trainer: {workers: 1, validate_every: 400}
