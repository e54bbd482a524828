# Retrieval and captioning on YouCook2 from the models given to --weights, each fine-tuned as its authors did.
# docs/reproducing.md says how to prepare the training and validation splits.
tasks:
  retrieval: {recipe: finetune/retrieval}
  captioning: {recipe: finetune/captioning}
architectures:
  univl:
    tasks:
      retrieval:
        recipe: univl/youcook2_retrieval
        published:
          source: the README of microsoft/UniVL, FT-Joint
          scores: {R@1: 22.69, R@5: 52.45, R@10: 65.86, MedR: 5}
          note: &lost Some of YouCook2's videos are no longer online, so the authors' copy may lack others than yours.
          conditions:
            <<: &split {train_videos: [1200, 1333], test_clips: [3300, 3492], rows_per_second: 1, subtitles: false}
            extractor: s3d_howto100m (1024 wide)
            max_frames: 48
            max_tokens: 48
            method: embeddings
      captioning:
        recipe: univl/youcook2_captioning
        published:
          source: the README of microsoft/UniVL, from the video alone
          scores: {BLEU-3: 0.1655, BLEU-4: 0.1117, METEOR: 0.1769, ROUGE-L: 0.4049, CIDEr: 1.2725}
          note: *lost
          conditions:
            <<: *split
            extractor: s3d_howto100m (1024 wide)
            max_frames: 96
            beams: 5
            tokeniser: PTB
  vlm:
    tasks:
      retrieval: {recipe: vlm/youcook2_retrieval}
      captioning:
        recipe: vlm/youcook2_captioning
        published:
          source: 'Table 5 of "Survey: Transformer based Video-Language Pre-training"'
          scores: {BLEU-4: 0.1227, METEOR: 0.1822, ROUGE-L: 0.4151, CIDEr: 1.39}
          note: *lost
          conditions:
            <<: *split
            extractor: s3d_howto100m (512 wide)
            max_frames: 32
            beams: 5
            tokeniser: PTB
