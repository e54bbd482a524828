import json

import numpy as np
import pytest
import torch

import pipeline
from datamodules import Caption, ShardSet, UserError, check
from datamodules.batches.clip_readers import FrameReader, RowGrid
from pipeline.streams.texts import open_texts
from tests.support import cli


def test_captions_from_a_file_join_by_video_and_what_does_not_fit_is_named(videos, tmp_path, capfd):
    (tmp_path / "dense.csv").write_text(
        "video,caption,start,end\n"
        "clip0001.mp4,a lamp,2,3\nclip0001.mp4,a ball,0,2\nclip0001.mp4,a room,,\n"
        "clip0001.mp4,too late,7,8\nclip0001.mp4,backwards,2,1\nclip0012,a wall,1,2\nother.mp4,a tree,0,1\n"
    )
    flags = ["--backbone", "caption_file", "--annotations", tmp_path / "dense.csv", "--out", tmp_path / "out"]
    status, _, warnings = cli(capfd, "extract", videos, *flags)
    assert status == 0 and not check(tmp_path / "out", workers=0).bad
    assert all(part in warnings for part in ("such as other", "22 of the 24 videos", "left out 2 captions"))
    shards = ShardSet(tmp_path / "out")
    reader = open_texts(shards, "dense_captions", "caption_file")
    assert reader.read(shards[1], (0, 2)) == [Caption("a room", 0, 3), Caption("a ball", 0, 2)]
    assert [text.text for text in reader.read(shards[1], (1.9, 2.1))] == ["a room", "a ball", "a lamp"]
    assert reader.read(shards[12], (0, 3)) == [Caption("a wall", 1, 2)] and reader.read(shards[0], (0, 3)) == []


def test_absolute_paths_are_read_given_the_videos_folder(synthetic, videos, tmp_path):
    (tmp_path / "dense.jsonl").write_text(
        json.dumps({"video": str(synthetic.parent / "clip0003.mp4"), "caption": "a dot"})
    )
    pipeline.extract(
        videos, "caption_file", tmp_path / "out", annotations=tmp_path / "dense.jsonl", videos=synthetic.parent
    )
    assert ShardSet(tmp_path / "out")[3].texts("caption_file") == [Caption("a dot", 0, 3)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("video,caption\nother.mp4,a tree\n", "describes none of the videos"),
        ("video,text\nclip0001.mp4,a tree\n", "caption"),
        ("video,caption,start,end\nclip0001.mp4,a tree,0,1\nclip0023.mp4,a bush,soon,1\n", "soon"),
        ("video,caption\n/data/clip0001.mp4,a tree\n", "--videos"),
    ],
)
def test_a_bad_file_is_refused_before_anything_is_written(videos, tmp_path, content, message):
    (tmp_path / "dense.csv").write_text(content)
    with pytest.raises(UserError, match=message):
        pipeline.extract(videos, "caption_file", tmp_path / "out", annotations=tmp_path / "dense.csv")
    assert not list(tmp_path.glob("out/*"))


def save_captioner(folder, family="blip"):
    """A random model, with weights large enough for its words to depend on the picture."""
    import transformers as hf

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"word{number}" for number in range(40))]
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes["initializer_range"] = 1.0
    vision = sizes | {"image_size": 32, "patch_size": 16}
    ids = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
    text = sizes | ids | {"vocab_size": len(words)}
    torch.manual_seed(0)
    if family == "blip":
        config = hf.BlipConfig(text_config=text | {"sep_token_id": 3}, vision_config=vision, initializer_range=1.0)
        model = hf.BlipForConditionalGeneration(config)
    elif family == "git":
        model = hf.GitForCausalLM(hf.GitConfig(vision_config=vision, **text))
    else:
        config = hf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
            hf.ViTConfig(**vision), hf.BertConfig(**text)
        )
        model = hf.VisionEncoderDecoderModel(config)
        model.generation_config.update(decoder_start_token_id=2, **ids)
    tokenizer = hf.BertTokenizer(vocab={word: number for number, word in enumerate(words)})
    processor = hf.BlipImageProcessor(size={"height": 32, "width": 32})
    for part in (model, tokenizer, processor):
        part.save_pretrained(folder)
    return model.eval(), tokenizer, processor


@pytest.mark.parametrize("family", ["blip", "git", "encoder_decoder"])
def test_a_captioning_model_describes_each_frame_and_its_corners(videos, tmp_path, family):
    model, tokenizer, processor = save_captioner(tmp_path / "model", family)
    options = {"weights": str(tmp_path / "model"), "regions": 2, "rate": 0.5, "workers": 0}
    pipeline.extract(videos / "shard-000002.tar", "captioner", tmp_path / "out", **options)
    shards = ShardSet(tmp_path / "out")
    reader = open_texts(shards, "dense_captions", "auto")
    assert (reader.extractor.size, reader.extractor.weights[:7]) == (32, "sha256:")

    def caption(picture):
        ids = model.generate(**processor(picture, return_tensors="pt"), max_new_tokens=20)
        return tokenizer.decode(ids[0], skip_special_tokens=True)

    seen = set()
    for stored in shards:
        frame = FrameReader(RowGrid(0.5, 9), 32, 1).read_rows(stored, np.array([1]))[0, 0]
        expected = dict.fromkeys(filter(None, [caption(frame), caption(frame[:19, :19])]))
        assert reader.read(stored, (2, 3)) == [Caption(text, 2, 3) for text in expected]
        seen |= expected.keys()
    assert len(seen) > 1


@pytest.mark.parametrize(
    ("fault", "message"),
    [("tokenizer*", "tokeniser|could not load"), ("model.safetensors", "could not load"), ("*", "could not load")],
)
def test_an_incomplete_captioner_is_refused(videos, tmp_path, fault, message):
    save_captioner(tmp_path / "model")
    for path in (tmp_path / "model").glob(fault):
        path.unlink()
    with pytest.raises(UserError, match=message):
        pipeline.extract(videos, "captioner", tmp_path / "out", weights=str(tmp_path / "model"))


@pytest.mark.parametrize("backbone", ["captioner", "detr"])
def test_code_that_comes_with_a_model_is_not_run(videos, tmp_path, backbone):
    (folder := tmp_path / "model").mkdir()
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "own.Config", "AutoModelForImageTextToText": "own.Model"}
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))
    with pytest.raises(UserError, match="custom code"):
        pipeline.extract(videos, backbone, tmp_path / "out", weights=str(folder))
    assert not (tmp_path / "ran").exists()
