# The authors' captioning on YouCook2: 5 epochs of about 10,000 clips, from the video alone. For their result with the
# transcript, add `--task.subtitles true`.
architecture: univl
task: {name: captioning, beams: 5, length_penalty: 0}
model: {cross_video_offset: 128}
video: {max_frames: 96, long_clips: first}
data: {max_tokens: 128}
optimizer: {name: bertadam}
stages:
  finetune:
    steps: 3125
    global_batch_size: 16
    group_size: 4
    groups_per_micro_batch: 4
    learning_rate: 0.00003
    learning_rate_scales: {text_encoder: 0.1}
    objectives: {words: 1}
