from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from datamodules.core.errors import UserError
from datamodules.core.record import Caption
from datamodules.formats import read_annotations


def cue(text):
    return f"00:00:01.000 --> 00:00:02.000\n{text}\n"


def captions_of(path):
    [source] = read_annotations("subtitles", path, path.parent)
    return source.record.captions


def texts_by_id(annotations, videos):
    sources = read_annotations("subtitles", annotations, videos)
    return {source.record.video_id: [caption.text for caption in source.record.captions] for source in sources}


def test_rolling_captions_reduce_to_the_lines_of_the_srt(shared):
    rolled, plain = (captions_of(shared / f"data/subtitles/manifesto.{suffix}") for suffix in ["vtt", "srt"])
    assert [(caption.text, caption.start) for caption in rolled] == [(caption.text, caption.start) for caption in plain]
    assert all(before.end <= after.start for before, after in pairwise(rolled))
    assert all(ours.end >= theirs.end for ours, theirs in zip(rolled, plain, strict=True))


@pytest.mark.parametrize(
    ("name", "lines", "words"), [("WAaKRUoY6Io.en.vtt", 92, 645), ("manifesto.vtt", 37, 206), ("youtube_dl.vtt", 3, 8)]
)
def test_real_files_give_their_true_counts(name, lines, words, shared):
    captions = captions_of(shared / "data/subtitles" / name)
    assert (len(captions), sum(len(caption.text.split()) for caption in captions)) == (lines, words)


@given(st.lists(st.sampled_from(["no", "no no", "stir it", "42"]), min_size=1, max_size=9), st.booleans())
def test_unrolling_recovers_what_was_said_even_when_it_repeats(tmp_path_factory, lines, has_word_times):
    text, previous = "WEBVTT\n\n", " "
    for second, line in enumerate(lines):
        shown = line.replace(" ", f"<00:00:0{second}.500><c> </c>") if has_word_times else line
        text += f"00:0{second}.000 --> 00:0{second}.990\n{previous}\n{shown}\n\n"
        text += f"00:0{second}.990 --> 00:0{second + 1}.000\n{line}\n \n\n"
        previous = line
    path = tmp_path_factory.mktemp("rolling") / "a.vtt"
    path.write_text(text)
    assert captions_of(path) == tuple(Caption(line, second, second + 1) for second, line in enumerate(lines))


@pytest.mark.parametrize(("name", "header", "mark"), [("a.srt", "", ","), ("a.vtt", "WEBVTT\n\n", ".")])
def test_ordinary_subtitles_keep_their_repeats_and_join_their_lines(name, header, mark, write):
    texts = ["Run!", "Run!", "Run!\nWhere to?", "1984", "Run!"]
    cues = [f"{n}\n00:00:0{n}{mark}000 --> 00:00:0{n + 1}{mark}000\n{text}\n" for n, text in enumerate(texts)]
    path = write(name, "\ufeff" + (header + "\n".join(cues)).replace("\n", "\r\n"))
    assert captions_of(path) == tuple(Caption(text.replace("\n", " "), n, n + 1) for n, text in enumerate(texts))


def test_markup_notes_and_cue_names_are_not_text(write):
    first = cue("{\\an8}<v Ann><i>Tom &amp; Jo</i><br>1 < 2 > 0&nbsp;&lt;b&gt;")
    path = write("a.vtt", f"WEBVTT\n\nSTYLE\n::cue {{}}\n\nintro\n{first}\nNOTE a\nremark\n\noutro\n{cue('bye')}")
    assert [caption.text for caption in captions_of(path)] == ["Tom & Jo 1 < 2 > 0 <b>", "bye"]


@pytest.mark.parametrize(
    "timing", ["00:00:03,000 -> 00:00:04,000", "00:00:03,000 -->", "00:00:7x,000 --> 0:09", "2 0:03 --> 0:04"]
)
def test_a_damaged_timing_line_is_refused_not_read_as_text(timing, write):
    with pytest.raises(UserError, match=r"a\.srt, line 4"):
        captions_of(write("a.srt", f"{cue('x')}\n{timing}\ny\n"))


def test_videos_and_subtitles_pair_by_name(write, videos):
    for name in ["a.mp4", "a.2.MKV", "x/a.mp4", "silent.mp4", "a.jpg"]:
        write(f"videos/{name}")
    for name in ["a.en.vtt", "a.2.SRT", "x/a.mp4.srt", "y/a.en-US.vtt"]:
        write(f"videos/{name}", cue(name))
    expected = {"a": ["a.en.vtt"], "a.2": ["a.2.SRT"], "silent": [], "x/a": ["x/a.mp4.srt"], "y/a": ["y/a.en-US.vtt"]}
    assert texts_by_id(None, videos) == expected
    missing = [source.path for source in read_annotations("subtitles", None, videos) if not source.path.exists()]
    assert missing == [videos / "y/a.mp4"]


def test_subtitles_may_be_in_a_folder_of_their_own(write, videos):
    for name in ["x/a.mp4", "y/a.mp4", "x/b.mp4", "c.mp4"]:
        write(f"videos/{name}")
    paths = [write(f"subs/{name}", cue(name)) for name in ["b.srt", "x/a.srt", "z/c.srt"]]
    assert texts_by_id(paths[0].parent, videos) == {"c": ["z/c.srt"], "x/a": ["x/a.srt"], "x/b": ["b.srt"], "y/a": []}
    assert texts_by_id(paths[0], videos) == {"x/b": ["b.srt"]}


@pytest.mark.parametrize(
    "names", [["a.vtt", "a.srt"], ["a.srt", "a.en.vtt"], ["a.en.srt", "a.de.vtt", "a.en-GB.vtt"], ["a.de.vtt"]]
)
def test_one_of_several_subtitle_files_is_chosen_by_the_documented_rule(names, write, videos):
    write("videos/a.mp4")
    for name in names:
        write(f"videos/{name}", cue(name))
    assert texts_by_id(None, videos) == {"a": names[:1]}


def test_languages_are_never_mixed_silently(write, videos, caplog):
    write("videos/a.de.vtt", cue("ja"))
    write("videos/b.en.vtt", cue("yes"))
    assert texts_by_id(None, videos) == {"a": ["ja"], "b": ["yes"]}
    assert "1 de, 1 en" in caplog.text
    write("videos/a.fr.vtt", cue("oui"))
    with pytest.raises(UserError, match=r"a\.de\.vtt.*a\.fr\.vtt"):
        texts_by_id(None, videos)


def test_an_empty_subtitle_file_is_named(write, caplog):
    assert captions_of(write("a.srt")) == ()
    assert "a.srt holds no cues" in caplog.text


def test_joined_segments_are_put_on_one_clock_and_a_cue_cut_at_the_border_is_whole(write):
    def segment(ticks, *cues):
        header = f"\ufeffWEBVTT\nX-TIMESTAMP-MAP=MPEGTS:{ticks},LOCAL:00:00:00.000\n"
        return header + "".join(f"\n00:0{start}.000 --> 00:0{end}.000\n{text}\n" for text, start, end in cues)

    text = segment(900000, ("a", 0, 1), ("b", 1, 2)) + segment(1080000, ("b", 0, 1), ("b", 1, 2)) + segment(1260000)
    assert captions_of(write("a.vtt", text))[0] == Caption("a", 0, 1)
    assert captions_of(write("a.vtt", text))[1:] == (Caption("b", 1, 3), Caption("b", 3, 4))


@pytest.mark.parametrize("mark", ["<u>{}</u>", '<font color="#00ff00">{}</font>', "<c.now>{}</c>"])
def test_a_highlighted_sentence_counts_once_each_time_that_it_is_said(mark, write):
    texts = [mark.format("stir") + " it", "stir it", "stir " + mark.format("it")] * 2 + [mark.format("no")] * 2
    path = write("a.srt", "".join(f"00:0{n}.000 --> 00:0{n + 1}.000\n{text}\n\n" for n, text in enumerate(texts)))
    said = [("stir it", 0, 3), ("stir it", 3, 6), ("no", 6, 7), ("no", 7, 8)]
    assert captions_of(path) == tuple(Caption(*each) for each in said)
