# A modern recipe against its controls, on SigLIP's features of MSR-VTT's key frames. See docs/msrvtt.md.
# Without bf16 instructions, leave out every key for precision.
models:
  univl: univl/modern
  dual-encoder-with-bank:
    recipe: dual_encoder/modern
    overrides: {model.query_bank: 2048}
controls: [zero_shot, dual_encoder]
seeds: [0, 1, 2]
overrides: {model.text_tower_precision: bf16, trainer.precision: bf16, trainer.workers: 0}
tasks:
  retrieval: {}
