# ActBERT at toy size: trains on any video-caption shards on a CPU and downloads nothing. Its regions are patches of
# colour and its action labels are verbs of the captions, both derived as it trains. Without stored features it reads
# simple colour statistics.
architecture: actbert
model:
  width: 64
  heads: 4
  feedforward_width: 128
  region_width: 48
  region_heads: 2
  region_feedforward_width: 48
  tangled_width: 64
  tangled_heads: 4
  text_layers: 2
  action_layers: 1
  region_layers: 1
  tangled_blocks: 1
  text_positions: 48
  action_classes: 32
  initial_std: 0.125  # BERT's 0.02 suits a width of 768. Here its attention would start too flat to learn a match.
  dropout: 0
video: {backbone: colours, size: 32, window: 2, rate: 1, max_frames: 5, long_clips: spread}
data: {regions: tiny, actions: tiny, max_regions: 6, max_tokens: 32}
stages:
  warm_up:
    steps: 100
    global_batch_size: 32
    group_size: 8
    groups_per_micro_batch: 4
    learning_rate: 0.001
    objectives: {state_nce: 1}
    global_negatives: [state_nce]
  pretraining:
    steps: 500
    global_batch_size: 32
    group_size: 8
    groups_per_micro_batch: 4
    learning_rate: 0.001
    objectives: {mlm: 1, mam: 1, mom: 1, match: 1, hard_align: 1, state_nce: 1}
trainer: {workers: 1, validate_every: 200}
