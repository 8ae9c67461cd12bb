"""Remote storage, through s3fs and a real MinIO server."""

import os
import secrets
import subprocess
import sys
import time
from unittest.mock import patch

import fsspec
import pytest
import torch

import lora_bridge
from lora_bridge import LoraBridgeError
from tests.judges import minio
from tests.storage.bucket_cases import *  # noqa: F403
from tests.storage.bucket_cases import QWEN, Bucket
from tests.support import CONFIG, WEIGHTS

pytestmark = pytest.mark.suite("buckets")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with minio.serving(tmp_path_factory.mktemp("minio")) as settings, patch.dict(os.environ, settings):
        fsspec.filesystem("s3").mkdir("adapters")
        yield


@pytest.fixture
def bucket(server):
    return Bucket(f"s3://adapters/{secrets.token_hex(4)}")


def command(*words):
    return [sys.executable, "-m", "lora_bridge", *map(str, words)]


@pytest.mark.parametrize("seen", [(), (WEIGHTS,)], ids=["withdrawn", "weights written"])
def test_a_killed_write_is_never_read_as_an_adapter(seen, bucket, tmp_path):
    out = lora_bridge.convert(QWEN.copy(tmp_path / "old", lora_alpha=1), bucket / "out", to="peft").path
    new = QWEN.copy(tmp_path / "new")
    torch.save({"v_head.weight": torch.zeros(2**25)}, new / "value_head.bin")  # it takes a while
    line = command("convert", new, out, "--to", "peft", "--force")
    with subprocess.Popen(line, env=os.environ | {"TMPDIR": str(tmp_path)}) as writer:
        while True:
            names = {name.rpartition("/")[2] for name in bucket.storage.find(out)}
            if CONFIG not in names and names.issuperset(seen):
                break
            assert writer.poll() is None, "it ended before it could be killed"
            bucket.storage.invalidate_cache()
            time.sleep(0.005)
        writer.kill()
    with pytest.raises(LoraBridgeError):
        lora_bridge.open_adapter(out, model=QWEN.base)
    assert lora_bridge.diff(
        lora_bridge.convert(QWEN, out, to="peft", model=QWEN.base, force=True).path, QWEN, model=QWEN.base
    ).same


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"AWS_SECRET_ACCESS_KEY": "a-wrong-secret"}, "is denied"),
        ({"AWS_ENDPOINT_URL": "http://127.0.0.1:1"}, "failed"),
    ],
    ids=["denied", "down"],
)
def test_one_clear_error_and_no_secret(settings, cause, bucket):
    environment = (
        os.environ
        | settings
        | {"AWS_MAX_ATTEMPTS": "1", "FSSPEC_S3": '{"config_kwargs": {"retries": {"max_attempts": 1}}}'}
    )
    for paths in ((bucket.upload(QWEN, "in"), bucket / "out"), (QWEN.folder, bucket / "out")):
        line = command("convert", *paths, "--to", "peft", "--model", QWEN.base)
        done = subprocess.run(line, env=environment, capture_output=True, text=True)
        assert done.returncode == 1 and done.stderr.count("error:") == 1 and cause in done.stderr
        assert "secret" not in done.stderr and "Traceback" not in done.stderr and not bucket.files("out")
