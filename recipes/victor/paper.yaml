# VICTOR on Chinese text and Inception-V4 features. The authors released neither code nor a schedule, so the batch,
# the rate and the length (about 10 epochs of Alivol-10M) are our choice.
architecture: victor
model:
  text_weights: google-bert/bert-base-chinese
  width: 768
  heads: 12
  feedforward_width: 3072
  text_layers: 12
  decoder_layers: 3
video: {backbone: inception_v4, feature_width: 1536, size: 299, rate: 1, max_frames: 32, long_clips: spread}
data: {max_tokens: 64}
stages:
  joint:
    steps: 800000
    global_batch_size: 128
    group_size: 16
    learning_rate: 0.0001
    objectives: {mlm: 1, lr: 1, som: 1, fom: 1, dual_vsa: 1, intra_mfm: 1, inter_mfm: 1}
trainer: {workers: 4}
