# The control for the modern recipes: SigLIP's two frozen towers, each with a linear map that starts as the identity.
# Before its first step it is zero-shot SigLIP on the mean of a clip's frames.
architecture: dual_encoder
model: {text_tower: auto}
video: {backbone: google/siglip-base-patch16-224, size: 224, rate: 1, max_frames: 32, long_clips: spread}
data: {max_tokens: 32}
stages:
  contrast:
    steps: 160
    global_batch_size: 256
    group_size: 16
    groups_per_micro_batch: 16
    learning_rate: 0.0003
    objectives: {tower_nce: 1}
    global_negatives: [tower_nce]
trainer: {workers: 1, validate_every: 100}
