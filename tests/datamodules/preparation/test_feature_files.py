import pickle

import h5py
import numpy as np
import pytest

import pipeline
from datamodules import Features, ShardSet, UserError, check, prepare
from datamodules.shards.format.manifest import Extractor
from tests.datamodules.sources import contents, prepare_features, rows_of, write_features, write_table
from tests.support import cli, curve, train_toy

IDS = ["Ab3dEf6hIj9", "v_cdefghijk", "-with.a.dot"]
ARRAYS = {name: rows_of(number) for number, name in enumerate(IDS)}


def stored(folder, stream="toy"):
    return {s.record.video_id: s.features(stream).read(0, len(s.features(stream))) for s in ShardSet(folder)}


def save_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file[name] = values


def each(save):
    return lambda folder: [save(folder, name, values) for name, values in ARRAYS.items()] and folder


def prefixed(name):
    return name if "." in name else f"v_{name}"


LAYOUTS = {
    "npy": each(lambda at, name, values: np.save(at / f"{name}.npy", values)),
    "HowTo100M": each(lambda at, name, values: np.save(at / f"{name}.webm.npy", values.astype(np.float16))),
    "subfolder": each(
        lambda at, name, values: np.save(at / "val" / f"{prefixed(name)}.npy", np.asfortranarray(values))
    ),
    "unpooled": each(lambda at, name, values: np.save(at / f"{name}.npy", values[..., None, None].astype(">f8"))),
    "npz": each(lambda at, name, values: np.savez_compressed(at / f"{name}.npz", features=values)),
    "hdf5": each(lambda at, name, values: save_hdf5(at / f"{name}.H5", {"rgb": values})),
    "one npz": lambda at: np.savez(at / "all.npz", **ARRAYS) or at / "all.npz",
    "one hdf5": lambda at: save_hdf5(at / "all.h5", ARRAYS) or at / "all.h5",
    "ActivityNet C3D": lambda at: (
        save_hdf5(at / "c3d.hdf5", {f"{prefixed(name)}/c3d_features": v for name, v in ARRAYS.items()})
        or at / "c3d.hdf5"
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_records(tmp_path, layout):
    (tmp_path / "features" / "val").mkdir(parents=True)
    table = write_table(tmp_path / "table.csv", [*(f"{name}.mp4" for name in IDS), "gone"])
    report = prepare_features(table, tmp_path / "out", LAYOUTS[layout](tmp_path / "features"), rate=2, workers=2)
    np.testing.assert_equal(stored(tmp_path / "out"), {name: v.astype(np.float16) for name, v in ARRAYS.items()})
    assert [problem.key for problem in report.left_out] == ["gone"] and "are missing" in report.left_out[0].reason
    shards = ShardSet(tmp_path / "out")
    assert [each.record.duration for each in shards] == [1.5, 2, 2.5] and shards.video is None
    assert shards.streams == {"toy": Extractor("toy", "authors", 4, 2)} and not check(tmp_path / "out", 0).bad


def test_each_bad_file_is_named_and_no_pickle_is_loaded(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    table = write_features(tmp_path, 14)
    objects = np.array([Payload()])
    bad = {
        "the others (rows, 4)": np.ones((4, 9)),
        "not (rows, width)": np.ones((3, 2, 4)),
        "the shape (0, 4)": np.ones((0, 4)),
        "not finite": np.full((3, 4), np.inf),
        "do not fit in fp16": np.full((3, 4), 1e6),
        "not an array of numbers": np.full((3, 4), "text"),
        "over the limit of 24": np.ones((90_000, 4), np.float16),
        "pickled objects are never loaded": objects,
    }
    for number, values in enumerate(bad.values()):
        np.save(tmp_path / f"v{number}.npy", values)
    (tmp_path / "v8.npy").write_bytes(pickle.dumps(Payload()))
    (tmp_path / "v9.npy").unlink()
    np.savez(tmp_path / "v9.npz", features=objects)
    (tmp_path / "v10.npy").write_bytes((tmp_path / "v11.npy").read_bytes()[:-4])
    report = prepare_features(table, tmp_path / "out")
    for problem, expected in zip(
        report.left_out, [*bad, "never loaded", "never loaded", "cannot be read"], strict=True
    ):
        assert expected in problem.reason
    (tmp_path / "all.pkl").write_bytes(pickle.dumps(Payload()))
    (tmp_path / "all.npz").write_bytes(pickle.dumps(Payload()))
    for name in ("all.pkl", "all.npz"):
        with pytest.raises(UserError, match="never loaded"):
            prepare_features(table, tmp_path / "other", tmp_path / name)
    assert report.videos == 3 and not (tmp_path / "ran").exists()


def test_an_array_too_large_to_store_is_not_read(tmp_path):
    with h5py.File(tmp_path / "all.h5", "w") as file:
        file["v0"] = rows_of(0)
        file.create_dataset("v1", (10**6, 10**6), "f4", chunks=(100, 100))
    report = prepare_features(write_table(tmp_path / "t.csv", ["v0", "v1"]), tmp_path / "out", tmp_path / "all.h5")
    assert report.videos == 1 and "over the limit" in report.left_out[0].reason


def test_one_of_several_arrays_must_be_chosen(tmp_path):
    np.savez(tmp_path / "v0.npz", rgb=rows_of(1), flow=rows_of(2))
    table = write_table(tmp_path / "table.csv", ["v0"])
    with pytest.raises(UserError, match=r"\['flow', 'rgb'\]; choose one with --array"):
        prepare_features(table, tmp_path / "out")
    prepare_features(table, tmp_path / "out", array="rgb")
    np.testing.assert_array_equal(stored(tmp_path / "out")["v0"], rows_of(1).astype(np.float16))


def test_a_video_never_gets_another_videos_features(tmp_path):
    for number, folder in enumerate("ab"):
        (tmp_path / "features" / folder).mkdir(parents=True)
        np.save(tmp_path / "features" / folder / "1.npy", rows_of(number))
    table = write_table(tmp_path / "table.csv", ["b/1.mp4", "c/1.mp4", "a/1.mp4"])
    prepare_features(table, tmp_path / "out", tmp_path / "features")
    assert {name: len(rows) for name, rows in stored(tmp_path / "out").items()} == {"b/1": 4, "a/1": 3}
    with pytest.raises(UserError, match="could be the video 'b/1' or 'c/1'"):
        prepare_features(table, tmp_path / "other", tmp_path / "features" / "a")
    with pytest.raises(UserError, match="could each be '1'"):
        prepare_features(write_table(table, ["1"]), tmp_path / "other", tmp_path / "features")


def test_two_folders_are_concatenated_and_a_model_trains_on_them(tmp_path, capfd):
    table = write_features(tmp_path / "2d", 12)
    motion = {f"v{number}": np.ones((len(rows_of(number)) + (1 if number else 9), 2)) for number in range(12)}
    save_hdf5(tmp_path / "3d.h5", motion)
    flags = "--features", table.parent, tmp_path / "3d.h5", "--extractor", "ResNet+SlowFast", "--rate", "2/3"
    status, _, errors = cli(capfd, "prepare", "table", "--annotations", table, *flags, "--out", tmp_path / "out")
    assert status == 0 and "v0: its features have 3 and 12 rows" in errors
    expected = np.hstack([rows_of(3), np.ones((6, 2))]).astype(np.float16)
    np.testing.assert_array_equal(stored(tmp_path / "out", "resnet_slowfast")["v3"], expected)
    assert train_toy(tmp_path / "out", tmp_path / "run", {"trainer.steps": 2}).finished and curve(tmp_path / "run")
    assert pipeline.load(tmp_path / "run").spec.extractor == Extractor("ResNet+SlowFast", "authors", 6, 2 / 3)


def test_features_named_s3d_howto100m_serve_imported_weights(shared, tmp_path, caplog):
    vocabulary = tmp_path / "vocabulary"
    vocabulary.mkdir()
    (vocabulary / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nabout\n")
    (vocabulary / "config.json").write_text('{"model_type": "bert"}')
    weights, model = shared / "reference" / "univl" / "weights.safetensors", tmp_path / "model"
    pipeline.import_checkpoint("univl", weights, model, tokenizer=str(vocabulary))
    np.savez(tmp_path / "s3d.npz", **{f"v{number}": rows_of(number, 24) for number in range(12)})
    table = write_table(tmp_path / "table.csv", [f"v{number}" for number in range(12)])
    for name in ("s3d_howto100m", "other"):
        prepare("table", table, None, tmp_path / name, features=Features(tmp_path / "s3d.npz", name, 1), workers=0)
    shards, settings = tmp_path / "s3d_howto100m", {"trainer.steps": 2, "data.max_tokens": 12}
    assert pipeline.evaluate_retrieval(model, shards, workers=0).clips == 12
    assert train_toy(shards, tmp_path / "run", settings, init=model).finished
    assert "expect lower scores" not in caplog.text
    with pytest.raises(UserError, match="expects features from s3d_howto100m"):
        pipeline.evaluate_retrieval(model, tmp_path / "other")


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ([], "give --videos"),
        (["--features", "."], "needs --extractor"),
        (["--videos", ".", "--rate", 1], "describes features"),
        (["--features", ".", "--extractor", "a", "--rate", "1/0"], "rate"),
        (["--features", ".", "--extractor", "a", "--rate", 0], "above zero"),
        (["--features", ".", "--extractor", "auto", "--rate", 1], "cannot be 'auto'"),
        (["--features", ".", "--extractor", "a", "--rate", 1, "--fps", 2], "stores no video"),
        (["--features", "nowhere", "--extractor", "a", "--rate", 1], "does not exist"),
        (["--videos", ".", "--columns", "video"], "--columns video"),
        (["--videos", ".", "--decode_deadline", 0], "above zero"),
        (["--videos", ".", "--exclude", "nowhere"], "nowhere"),
    ],
)
def test_a_mistake_exits_2_with_one_message_and_writes_nothing(tmp_path, capfd, monkeypatch, flags, named):
    table = write_features(tmp_path, 1)
    monkeypatch.chdir(tmp_path)
    before = contents(tmp_path)
    status, _, errors = cli(capfd, "prepare", "table", "--annotations", table, "--out", "out", *flags)
    assert status == 2 and named in errors and len(errors.splitlines()) == 1 and contents(tmp_path) == before
