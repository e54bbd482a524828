"""What is particular to one kind of store: the Hub, proxies, signed URLs, and buckets that may not be listed."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import traceback
from contextlib import contextmanager
from urllib.parse import unquote

import pytest
from aiohttp import web

import pipeline
from benchmarks.loopback import serving
from datamodules import ShardSet, UserError
from datamodules.core.errors import StorageOutage
from datamodules.core.redaction import without_secrets
from datamodules.io import hub
from datamodules.shards.external import records as foreign
from datamodules.shards.external.scanning import scan
from tests.datamodules.samples import sampled_from
from tests.datamodules.shards.test_foreign import numbered
from tests.object_store import Faults
from tests.support import cli

READ_ALL = """
import json, sys
from datamodules import ShardSet, UserError
for line in sys.stdin:
    try:
        print(json.dumps([[s.key, s.captions[0].text] for s in ShardSet(line.strip())]), flush=True)
    except UserError as error:
        print(json.dumps(str(error)), flush=True)
"""


def captions_in(location):
    return [[stored.key, stored.captions[0].text] for stored in ShardSet(location)]


@contextmanager
def hub_of(folder, scratch):
    """A private dataset `owner/set`, whose tars lie on another server, and a process that reads from it."""
    faults, expired = Faults(), scratch / "expired"

    def content_network(request):
        signature = "new" if expired.exists() else "old"
        return "deny" if "Authorization" in request.headers or request.query["sig"] != signature else faults(request)

    def hub_itself(request):
        if request.headers.get("Authorization") != "Bearer dummy" or "/owner/set" not in request.path:
            return web.Response(status=401, headers={"X-Error-Code": "RepoNotFound"})
        if "/resolve/main/" in request.path:
            name = request.path.partition("/resolve/main/")[2]
            signature = "new" if expired.exists() else "old"
            moved = {"Location": f"{files.url}/{name}?sig={signature}"}
            return web.Response(status=302, headers=moved) if (folder / name).is_file() else web.Response(status=404)
        if "/tree/main" not in request.path:
            return web.json_response({"id": "owner/set"})
        inside = folder / unquote(request.path.partition("/tree/main")[2]).strip("/")
        held = {str(path.relative_to(folder)): path.read_bytes() for path in inside.iterdir() if path.is_file()}
        rows = [{"path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()} for name, data in held.items()]
        return web.json_response([row | {"type": "file"} for row in rows])

    with serving(folder, intercept=content_network) as files, serving(scratch, intercept=hub_itself) as api:
        settings = {"HF_ENDPOINT": api.url, "HF_TOKEN": "dummy", "HF_HOME": str(scratch), "no_proxy": "127.0.0.1"}
        settings |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "0", "VIDLANG_CACHE_GB": "0"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", READ_ALL], env=os.environ | settings, **pipes) as reader:

            def read(location):
                print(location, file=reader.stdin, flush=True)
                return json.loads(reader.stdout.readline())

            yield read, api, files


@pytest.mark.slow
def test_the_hub_is_read_by_range_with_few_requests_to_itself(features, tmp_path):
    folder = shutil.copytree(features, tmp_path / "repository" / "features").parent
    tar = numbered(folder / "bare" / "0.tar", [bytes(2**20)] * 12)
    with hub_of(folder, tmp_path) as (read, api, files):
        assert read("hf://datasets/owner/set/features") == captions_in(features)
        assert files.sent_bytes < sum(path.stat().st_size for path in features.iterdir())
        assert api.requests <= 2 + 2 * 7 < 60 < files.requests
        (tmp_path / "expired").touch()
        assert read("hf://datasets/owner/set@main/features") == read("hf://datasets/owner/set/features")

        assert "hf auth login" in read("hf://datasets/owner/other")
        assert "hf://datasets/OWNER/NAME" in read("hf://datasets/set")

    with hub_of(folder, tmp_path) as (read, api, files):
        for first in (10, 20):  # The second tar has the size of the first.
            numbered(tar, [bytes(2**20)] * 12, first)
            sent = files.sent_bytes
            assert read("hf://datasets/owner/set/bare") == [[str(n), f"clip {n}"] for n in range(first, first + 12)]
            assert files.sent_bytes - sent < tar.stat().st_size / 10


@pytest.mark.parametrize(
    ("path", "resolved"),
    [
        ("datasets/a/b/c d/0.tar", "datasets/a/b/resolve/main/c%20d/0.tar"),
        ("datasets/a/b@refs/pr/3/0.tar", "datasets/a/b/resolve/refs%2Fpr%2F3/0.tar"),
        ("a/b@v1%2Fx/0.tar", "a/b/resolve/v1%2Fx/0.tar"),
        ("buckets/a/b/0.tar", "buckets/a/b/resolve/0.tar"),
    ],
)
def test_a_path_on_the_hub_becomes_the_url_that_its_client_uses(monkeypatch, path, resolved):
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", "http://127.0.0.1:1")
    assert hub._url_of(f"hf://{path}") == f"http://127.0.0.1:1/{resolved}"


def test_a_proxy_is_used_unless_the_host_is_exempt(features, monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with serving(features) as origin, serving(features) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        assert sampled_from(origin.url, 1, workers=1) == sampled_from(features, 1)
        assert origin.requests == 0 < (proxied := proxy.requests)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert len(ShardSet(origin.url)) == 60 and (origin.requests, proxy.requests) == (1, proxied)


@pytest.mark.slow
def test_a_bucket_that_may_not_be_listed_gives_the_tars_that_are_named(s3, videos, tmp_path, monkeypatch):
    monkeypatch.setattr("datamodules.shards.stores._WORTH_A_LISTING", 1)
    s3.files.put([str(tar) for tar in videos.glob("*.tar")], f"{s3.url}/bare/")
    s3.files.put(str(videos), f"{s3.url}/prepared", recursive=True)
    s3.faults.begin("deny", "list-type|prepared/manifest")
    s3.faults.begin("hide_missing")
    assert captions_in(s3.url + "/bare/shard-00000{0..2}.tar") == captions_in(videos)
    with pytest.raises(UserError, match=r"denied.*brace pattern"):
        ShardSet(s3.url + "/bare")
    with pytest.raises(UserError, match=r"bare/3\.tar.*a missing file looks so"):
        ShardSet(s3.url + "/bare/3.tar")
    # Its indexes show that it has one, and without it these would be other data.
    with pytest.raises(UserError, match=r"manifest\.json: access is denied"):
        ShardSet(s3.url + "/prepared/shard-000000.tar")


def signature(name, day=1):
    return f"?day={day}&sig=SECRET%2F%7e{hashlib.sha1(f'{name}{day}'.encode()).hexdigest()}%3D"


def each_file_signed(request):
    """As on S3, a signature is for one file and one method."""
    path, mark, query = request.raw_path.partition("?")
    is_good = request.method == "GET" and mark + query in (signature(path[1:], 1), signature(path[1:], 2))
    return None if is_good else "deny"


def test_signed_tars_are_one_folder_and_the_same_data_when_signed_again(videos, tmp_path, monkeypatch):
    names = [tar.name for tar in sorted(videos.glob("*.tar"))]
    with serving(videos, intercept=each_file_signed) as server:
        first = "::".join(f"{server.url}/{name}{signature(name)}" for name in names)
        renewed = server.url + "/{" + ",".join(name + signature(name, 2) for name in names) + "}"
        assert sampled_from(first, 2, workers=1) == sampled_from(videos, 2)
        monkeypatch.delattr(foreign, "scan")
        assert captions_in(renewed) == captions_in(videos)
        assert ShardSet(renewed).fingerprint == ShardSet(first).fingerprint and len(ShardSet(first).folders) == 1
        pipeline.extract(first.rpartition("::")[2], "colours", tmp_path / "out", workers=0)
    assert b"SECRET" not in b"".join(path.read_bytes() for path in (tmp_path / "out").iterdir())
    assert list(ShardSet(tmp_path / "out").streams) == ["colours"]


def test_a_folders_signature_serves_all_its_files_and_is_never_shown(features, monkeypatch, capfd):
    faults, query = Faults(), signature("folder")
    with serving(features, intercept=lambda r: faults(r) if r.raw_path.endswith(query) else "deny") as server:
        shards = ShardSet(f"2*{server.url}/{query}")
        assert shards.fingerprint == ShardSet(features).fingerprint and shards.location == f"2*{server.url}/?***"
        assert sampled_from(f"{server.url}/shard-000001.tar{query}", 1) == sampled_from(
            features / "shard-000001.tar", 1
        )
        status, _, shown = cli(capfd, "check", server.url + signature("expired"))
        assert status == 2 and "sign the URL again" in shown
        monkeypatch.setenv("VIDLANG_OUTAGE_SECONDS", "0.1")
        for fault, kind in (("fail", StorageOutage), ("reset", StorageOutage), ("deny", UserError)):
            with faults.during(fault), pytest.raises(kind) as caught:
                list(shards)
            shown += "".join(traceback.format_exception(caught.value))
    assert "SECRET" not in shown + capfd.readouterr().err


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("cannot read https://h/a.tar?s=1&t=2:00; try", "cannot read https://h/a.tar?***; try"),
        ("3*http://h/a?s=1::1*http://u:p@h/b?s=2", "3*http://h/a?***::1*http://***@h/b?***"),
        ("{http://h/a?s=1,http://h/b?s=2}", "{http://h/a?***,http://h/b?***"),
        ("pipe:curl 'https://h/a?s=1' -f", "pipe:curl 'https://h/a?***' -f"),
        ("why? /data/a?b hf://datasets/a/b@v1 http://h:80/a@b", None),
    ],
)
def test_only_queries_and_passwords_are_hidden(text, shown):
    assert without_secrets(text) == (shown or text) == without_secrets(shown or text)


def test_a_query_may_name_the_tar(videos):
    def by_query(request):
        if request.query:
            return web.Response(status=302, headers={"Location": request.query["file"]})
        return None if request.path.endswith(".tar") else web.Response(status=404)

    with serving(videos, intercept=by_query) as server:
        assert captions_in(server.url + "/get?file=shard-00000{0..2}.tar") == captions_in(videos)


@pytest.mark.parametrize(
    ("sizes", "most_requests", "most_share"),
    [([20_000] * 1000, 16, 1.01), ([2**20] * 20, 23, 0.01), ([2**20, 1000, 1000] * 10, 23, 0.02)],
)
def test_indexing_reads_through_small_members_and_steps_over_large_ones(tmp_path, sizes, most_requests, most_share):
    content, asked = numbered(tmp_path / "0.tar", [bytes(size) for size in sizes]).read_bytes(), []

    def read(offset, size):
        asked.append(size)
        return content[offset : offset + size]

    remote = scan(read, len(content), "s3://bucket/0.tar")
    assert len(asked) <= most_requests and sum(asked) <= most_share * len(content)
    assert remote == scan(read, len(content), "0.tar") and len(remote.records) == len(sizes)


def test_a_tar_that_another_process_indexes_meanwhile_is_not_indexed_again(tmp_path, monkeypatch):
    for number in range(6):
        numbered(tmp_path / f"{number}.tar", [b"clip"], number)
    scanned = []

    def overtaken(read, size, location):
        scanned.append(location)
        if len(scanned) == 1:
            ShardSet(tmp_path)
        return scan(read, size, location)

    monkeypatch.setattr(foreign, "scan", overtaken)
    assert len(ShardSet(tmp_path)) == 6 and len(scanned) == 1 + 6
