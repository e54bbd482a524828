# The ten tiny recipes on retrieval, after as many records each. It runs on any video-caption shards, on a CPU and
# with no download. Models that cannot embed a text or a clip alone are taught to, so all are scored the same way.
models:
  videobert: videobert/tiny
  hero: hero/tiny
  clipbert: clipbert/tiny
  decembert: decembert/tiny
  vlm: vlm/tiny
  vatt: vatt/tiny
  victor: victor/tiny
  cbt: cbt/tiny
  actbert: actbert/tiny
  univl: univl/tiny
budget: {records: 6400}
seeds: [0]
tasks:
  retrieval:
    recipe: finetune/retrieval
    budget: {records: 3200}
    overrides:
      stages.all: {global_batch_size: 32, group_size: 8, learning_rate: 0.001, learning_rate_scales.head: 3}
      trainer.workers: 1
