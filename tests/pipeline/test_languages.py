"""Text in other scripts, from the table to the printed caption and its score."""

import json

import pytest

import pipeline
from datamodules import prepare
from datamodules.media import write_video
from pipeline.tasks.language.caption_metrics import caption_scores, has_java, tokenised
from pipeline.tokenizer import TextTokenizer
from tests.every_model import Bench, ShortRun
from tests.image_text import FPS, scene
from tests.support import cli

SENTENCES = [
    "一个3岁的孩子在切洋葱，然后放进锅里。",  # noqa: RUF001
    "女性がパンを焼いて、食べます。",
    "한 남자가 요리를 하고 있다",
    "एक आदमी खाना बना रहा है",
    "ผู้ชายกำลังทำอาหาร",
    "la crème brûlée est prête",
]
CHINESE = {"red": "红色的画面，很亮。", "blue": "蓝色的天空有2朵云。"}  # noqa: RUF001


def written(tokenizer, text):
    return tokenizer.decode(tokenizer.sentence(text, 99).tolist())


@pytest.mark.parametrize("text", SENTENCES)
def test_a_counted_vocabulary_writes_what_it_read(text):
    assert written(TextTokenizer.counted(SENTENCES, max_words=3), text) == text


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["google-bert/bert-base-multilingual-cased", "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"]
)
def test_so_does_a_public_one(name):
    tokenizer, texts = TextTokenizer.pretrained(name), [*SENTENCES[:4], SENTENCES[5]]
    assert [written(tokenizer, text) for text in texts] == texts


@pytest.mark.parametrize(
    "java", [False, pytest.param(True, marks=pytest.mark.skipif(not has_java(), reason="no Java"))]
)
def test_metrics_take_characters_for_words_only_where_there_are_no_spaces(java):
    split = tokenised(["他用iPhone拍照，很好。", "パンを焼く", SENTENCES[2], SENTENCES[3]], java)  # noqa: RUF001
    assert split == ["他 用 iphone 拍 照 很 好", "パ ン を 焼 く", SENTENCES[2], SENTENCES[3]]


def test_a_chinese_caption_that_is_nearly_right_scores_nearly_in_full():
    caption, reference = tokenised(["一个男人在切洋葱", "一个女人在切洋葱。"], java=False)
    assert caption_scores([caption], [[reference]], meteor=False)["BLEU-1"] == pytest.approx(7 / 8)


@pytest.fixture(scope="module")
def chinese(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("chinese"), ["video,caption"]
    for number, colour in enumerate([*CHINESE] * 4):
        write_video(folder / f"{colour}{number}.mp4", scene(colour, 1, number), FPS)
        rows.append(f"{colour}{number}.mp4,{CHINESE[colour]}")
    (folder / "t.csv").write_text("\n".join(rows))
    prepare("table", folder / "t.csv", folder, folder / "shards", workers=0)
    return folder


def test_a_model_tuned_on_chinese_prints_it_as_a_person_would(chinese, tmp_path, capfd):
    ShortRun("univl", chinese / "shards", tmp_path / "run", {"trainer.steps": 2, "video.backbone": "colours"})()
    flags = ["--steps=80", "--stages.all.learning_rate=3e-3", "--stages.all.global_batch_size=8", "--trainer.workers=0"]
    flags += ["--stages.all.group_size=2", "--wandb.mode=disabled", "--init", tmp_path / "run"]
    tuned = tmp_path / "tuned"
    assert cli(capfd, "train", "finetune/captioning", "--shards", chinese / "shards", "--out", tuned, *flags)[0] == 0
    printed = cli(capfd, "caption", tuned, chinese / "red0.mp4", chinese / "blue1.mp4", "--json")[1]
    assert [row["caption"] for row in json.loads(printed)["videos"]] == list(CHINESE.values())
    assert CHINESE["red"] in printed
    result = json.loads(cli(capfd, "evaluate", "captioning", tuned, "--shards", chinese / "shards", "--json")[1])
    assert result["BLEU-4"] == pytest.approx(1) and result["protocol"]["tokeniser"] == "characters"


@pytest.mark.slow
def test_an_english_vocabulary_is_warned_of(chinese, videos, caplog):
    bert = {"model.text_weights": "google/bert_uncased_L-2_H-128_A-2", "model.width": 128, "model.heads": 2}
    bert |= {"model.feedforward_width": 512, "model.text_layers": 2}
    Bench.new("univl", videos, bert)
    assert "univl/multilingual" not in caplog.text
    Bench.new("univl", chinese / "shards", bert)
    assert "univl/multilingual" in caplog.text


@pytest.mark.acceptance
@pytest.mark.timeout(1800)
def test_the_multilingual_recipe_learns_chinese_and_answers_in_english(chinese, tmp_path, caplog):
    pipeline.extract(chinese / "shards", "resnet18", tmp_path / "features")
    pipeline.train("univl/multilingual", tmp_path / "features", tmp_path / "run", {"trainer.steps": 12})
    assert "cannot spell" not in caplog.text
    scores = pipeline.load(tmp_path / "run").score(
        [*CHINESE.values(), "a bright red picture", "a blue sky with two clouds"],
        [chinese / "red0.mp4", chinese / "blue1.mp4"],
    )
    assert scores.argmax(1).tolist() == [0, 1, 0, 1]
