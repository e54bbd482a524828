import pytest

import pipeline
from datamodules import Caption, ShardSet, UserError, check
from pipeline.streams.texts import open_texts
from pipeline.streams.verbs import Lexicon
from tests.support import cli


@pytest.mark.parametrize(
    ("text", "verbs"),
    [
        ("She chops, stirs and fries; he sliced, carried and tied", "chop stir fry slice carry tie"),
        ("a man is running and swimming, then he ate and slept", "run swim eat sleep"),
        ("she taped the box and tapped it", "tape tap"),
        ("we\N{RIGHT SINGLE QUOTATION MARK}ll water the plants with water", "water"),
        ("Oil the pan and pour in olive oil", "oil pour"),
        ("place chicken in a bowl and season generously", "place season"),
        ("add chopped onions and a pinch of baking soda", "add"),
        ("cut it into slices by pressing the cut side", "cut press"),
        ("a red cross moves left on a brown background", "move"),
        ("they left the building", "leave"),
        ("this is what you have and I know it", ""),
        ("", ""),
    ],
)
def test_verbs_are_found_in_any_form_and_told_from_nouns(text, verbs):
    assert Lexicon.english().verbs_in(text) == verbs.split()


def test_each_span_has_its_distinct_verbs_and_the_most_used_first():
    captions = [Caption("he sings and dances"), Caption("dancing"), Caption("stir, stir", 2.0, 3.0)]
    assert Lexicon.english().actions(captions) == [Caption("dance"), Caption("sing"), Caption("stir", 2.0, 3.0)]


def test_stored_actions_need_no_video_and_equal_those_mined_in_the_loader(features, tmp_path):
    pipeline.extract(features, "verbs", tmp_path / "out")
    shards = ShardSet(tmp_path / "out")
    stored, tiny = (open_texts(shards, "actions", name) for name in ("auto", "tiny"))
    assert stored.extractor == tiny.extractor and list(shards.streams) == ["verbs", "toy"]
    found = set()
    for record in shards:
        for caption in record.record.captions:
            span = (caption.start, caption.end)
            actions = stored.read(record, span)
            assert actions == tiny.read(record, span) == Lexicon.english().actions([caption])
            found |= {action.text for action in actions}
    assert {"chop", "stir", "add", "pour", "mix"} <= found and not {"onion", "pan", "well"} & found
    assert not check(tmp_path / "out", workers=0).bad


def test_a_users_list_replaces_the_lexicon(videos, tmp_path, capfd):
    (tmp_path / "verbs.txt").write_text("# Ours\nGlide, slides\n\nfly flew\n")
    arguments = ["--backbone", "verbs", "--verbs", tmp_path / "verbs.txt", "--out", tmp_path / "out"]
    assert cli(capfd, "extract", videos, *arguments)[0] == 0
    shards = ShardSet(tmp_path / "out")
    reader = open_texts(shards, "actions", "verbs")
    assert reader.read(shards[0], (1, 2)) == [Caption("glide", 0, 3)] and reader.extractor.classes == 2
    assert not reader.extractor.matches(Lexicon.english().extractor)


def test_videos_without_a_verb_are_kept_and_counted(videos, tmp_path, caplog):
    (tmp_path / "verbs.txt").write_text("knit")
    assert pipeline.extract(videos, "verbs", tmp_path / "out", verbs=tmp_path / "verbs.txt").videos == 24
    assert "24 of the 24 videos have no actions" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("# none\n", "lists no verbs"),
        ("cut\npick up", "line 2: 'up'"),
        ("cut,12", "not a word"),
        (None, "cannot be read"),
    ],
)
def test_a_bad_list_is_refused(tmp_path, content, message):
    if content:
        (tmp_path / "verbs.txt").write_text(content)
    with pytest.raises(UserError, match=message):
        Lexicon.read(tmp_path / "verbs.txt")
