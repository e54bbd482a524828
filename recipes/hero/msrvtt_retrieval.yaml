# The authors' retrieval on MSR-VTT from the video alone. A group is one GPU's share. They also gather negatives from
# all GPUs, and weight the hardest ones from step 2,000; this recipe does neither.
architecture: hero
task: {name: retrieval, margin: 0.1}
video: {rate: 0.5, max_frames: 100}
data: {max_tokens: 62}
optimizer: {beta2: 0.98}
stages:
  finetune:
    steps: 4000
    global_batch_size: 768
    group_size: 96
    learning_rate: 0.00007
    objectives: {pairs: 10}
