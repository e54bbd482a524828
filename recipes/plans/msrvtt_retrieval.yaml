# Text-to-video retrieval on MSR-VTT from the models given to --weights, each fine-tuned as its authors did.
# docs/reproducing.md says how to prepare the 9K training split and the 1k-A test list.
tasks:
  retrieval: {recipe: finetune/retrieval}
architectures:
  univl:
    tasks:
      retrieval:
        recipe: univl/msrvtt_retrieval
        published:
          source: the README of microsoft/UniVL, FT-Joint
          scores: {R@1: 27.2, R@5: 55.7, R@10: 68.7, MedR: 4}
          conditions:
            <<: &9k {train_videos: 9000, train_captions: 180000}
            test_queries: 1000
            test_ids: &1k-A 49a09fb68f7ec52b
            extractor: s3d_howto100m (1024 wide)
            rows_per_second: 1
            max_frames: 48
            max_tokens: 48
            subtitles: false
            method: embeddings
  vlm:
    tasks:
      retrieval:
        recipe: vlm/msrvtt_retrieval
        published:
          source: &survey 'Table 4 of "Survey: Transformer based Video-Language Pre-training"'
          scores: {R@1: 28.1, R@5: 55.5, R@10: 67.4, MedR: 4}
          conditions:
            <<: *9k
            test_queries: 1000
            test_ids: *1k-A
            extractor: s3d_howto100m (512 wide)
            rows_per_second: 1
            max_frames: 32
            max_tokens: 63
            subtitles: false
            method: embeddings
  # The survey says neither on which split HERO was tuned, nor how many clips of a video ClipBERT was tested on.
  hero:
    tasks:
      retrieval:
        recipe: hero/msrvtt_retrieval
        published:
          source: *survey
          scores: {R@1: 16.8, R@5: 43.4, R@10: 57.7}
          conditions:
            train_videos: null
            test_ids: null
            extractor: resnet152_slowfast (4352 wide)
            rows_per_second: 0.5
            max_frames: 100
  clipbert:
    tasks:
      retrieval:
        recipe: clipbert/msrvtt_retrieval
        published:
          source: *survey
          scores: {R@1: 22.0, R@5: 46.8, R@10: 59.9, MedR: 6}
          conditions: {train_videos: [7000, 7010], test_ids: null, max_frames: null}
