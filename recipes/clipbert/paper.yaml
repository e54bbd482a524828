# ClipBERT's image-text pre-training, with the sizes and schedule of the authors' released code: 40 epochs of 5.6
# million captions from COCO and Visual Genome, two to a picture. A group is one GPU's 32 pictures.
# The ResNet starts from timm's ImageNet weights; the authors' came from a Visual Genome detector.
# For video, add `--video.size 448 --video.window 2`.
architecture: clipbert
model:
  text_weights: google-bert/bert-base-uncased
  width: 768
  heads: 12
  feedforward_width: 3072
  text_layers: 12
  cnn: resnet50
  cnn_style: timm
  frozen_stages: 2
video: {size: 768, window: 1, rate: 1, max_frames: 16}
data: {clips_per_video: 1, captions_per_video: 2, max_tokens: 30, kept_cells: 100}
optimizer: {beta2: 0.98, weight_decay: 0.001, max_gradient_norm: 5}
stages:
  pretrain:
    steps: 218750
    global_batch_size: 512
    group_size: 32
    learning_rate: 0.00005
    objectives: {mlm: 1, match: 1}
trainer: {workers: 4}
