"""An S3 on loopback: `moto`, behind a front whose faults can be switched on and off from any process."""

import json
import multiprocessing
import os
import re
import sys
import uuid
from contextlib import contextmanager

import fsspec
import pytest

from benchmarks.loopback import serving
from tests.processes import started


class Faults:
    """The faults of a server from `serving(..., intercept=faults)`. Make it before the server."""

    def __init__(self):
        self._rules = multiprocessing.Array("c", 4096)

    def __call__(self, request):
        line = f"{request.method} {request.raw_path}"
        return next((fault for fault, pattern in self._read() if re.search(pattern, line)), None)

    def begin(self, fault="fail", matching=""):
        """`matching` is searched for in each request, as in "PUT /bucket/key?query". The first rule that fits wins."""
        self._rules.value = json.dumps([*self._read(), (fault, matching)]).encode()

    def end(self):
        self._rules.value = b""

    @contextmanager
    def during(self, fault="fail", matching=""):
        self.begin(fault, matching)
        try:
            yield
        finally:
            self.end()

    def _read(self):
        return json.loads(self._rules.value or "[]")


class LoopbackS3:
    def __init__(self, direct, front, faults):
        self.front, self.endpoint, self.faults = front, front.url, faults
        self.outage = faults.during
        """`with s3.outage():` answers every request with 503 SlowDown. It takes another `Fault` and a pattern."""
        self.environment = environment_for(front.url)
        self._direct, self.url = direct, None

    @property
    def files(self):
        """An fsspec client that no fault reaches."""
        keys = {"key": "dummy", "secret": "dummy"}
        return fsspec.filesystem("s3", endpoint_url=self._direct, use_listings_cache=False, **keys)

    def new_bucket(self):
        self.files.mkdir(url := f"s3://bucket-{uuid.uuid4().hex[:8]}")
        return url

    @contextmanager
    def in_use(self, endpoint=None, new_bucket=True):
        """Point this process and its children here."""
        clients = fsspec.get_filesystem_class("s3")  # Each keeps the endpoint that it was made with.
        with pytest.MonkeyPatch.context() as patch:
            for name in [name for name in os.environ if name.startswith("AWS_")]:
                patch.delenv(name)
            for name, value in environment_for(endpoint or self.endpoint).items():
                patch.setenv(name, value)
            clients.clear_instance_cache()
            if new_bucket:
                self.url = self.new_bucket()
            try:
                yield self
            finally:
                self.faults.end()
                clients.clear_instance_cache()


def environment_for(endpoint):
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }


@contextmanager
def loopback_s3(log):
    """`log` gets a line for each request that reaches the store."""
    from tests.support import wait_for

    faults = Faults()
    with started([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", 0], log):
        direct = wait_for(lambda: re.search(r"Running on (http://127\.0\.0\.1:\d+)\s", log.read_text()))[1]
        with serving(direct, intercept=faults) as front:
            yield LoopbackS3(direct, front, faults)
