# VICTOR at toy size: trains on any video-caption shards on a CPU and downloads nothing. A short run needs a key
# network that follows closely, short queues, and more shuffled sentences and frames than the paper's 15%.
architecture: victor
model:
  width: 64
  heads: 4
  feedforward_width: 128
  text_layers: 2
  decoder_layers: 1
  text_positions: 48
  frame_slots: 6
  embedding_width: 32
  temperature: 0.1
  momentum: 0.9
  queue_size: 128
  vsa_attention: separate
video: {backbone: colours, size: 32, window: 2, rate: 2, max_frames: 6, long_clips: spread}
data: {max_tokens: 32, sentence_shuffle_rate: 0.5, frame_shuffle_rate: 0.5}
stages:
  joint:
    steps: 400
    global_batch_size: 24
    group_size: 6
    groups_per_micro_batch: 4
    learning_rate: 0.003
    objectives: {mlm: 1, lr: 1, som: 1, fom: 1, dual_vsa: 1, intra_mfm: 1, inter_mfm: 1}
trainer: {workers: 1, validate_every: 100}
