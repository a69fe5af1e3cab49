"""Data and runs in a bucket of a local S3 server."""

import json
import subprocess
import sys
import time

import pandas as pd
import pytest
from moto.server import ThreadedMotoServer
from pyarrow import fs

from search.storage.backend import download_data, lock_run_directory
from tasks.runtime.errors import InputError


@pytest.fixture(scope="module")
def bucket(stripes):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = "http://{}:{}".format(*server.get_host_and_port())
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", endpoint)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        for name in "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY":
            patch.setenv(name, "testing")
        store = fs.S3FileSystem(endpoint_override=endpoint, region="us-east-1", allow_bucket_creation=True)
        store.create_dir("lab")
        fs.copy_files(stripes, "lab/stripes", destination_filesystem=store)
        yield store
    server.stop()


def write_object(bucket, key, text):
    with bucket.open_output_stream(key) as stream:
        stream.write(text.encode())


def read_trial_mtimes(bucket):
    entries = bucket.get_file_info(fs.FileSelector("lab/run/logits", allow_not_found=True))
    return {info.path: info.mtime for info in entries}


@pytest.mark.usefixtures("single_core")
def test_a_run_in_a_bucket_is_killed_and_resumed(bucket, command, tiny, monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    arguments = ["s3://lab/stripes", "--out", "s3://lab/run", "--config", tiny, "--seeds", 3, "--epochs", 8]
    with subprocess.Popen([sys.executable, "-m", "search.run", *map(str, arguments)]) as driver:
        while not read_trial_mtimes(bucket):
            assert driver.poll() is None
            time.sleep(0.25)  # Each listing takes CPU time from the driver.
        driver.kill()
    mtimes_before = read_trial_mtimes(bucket)
    assert len(mtimes_before) < 6
    result = command("search.run", *arguments, "--test", "s3://lab/stripes/")
    assert result.returncode == 0, result.stderr
    assert mtimes_before.items() < read_trial_mtimes(bucket).items()
    with download_data("s3://lab/run") as run_directory:
        assert (
            pd.read_parquet(run_directory / "logits").groupby(["member", "sample"]).size().tolist()
            == [1] * 3 * 48
        )
        # Every test image is a copy of a training image, so none is scored.
        assert json.loads((run_directory / "ensemble.json").read_text())["test"] is None
        assert (run_directory / "test.csv").is_file()
        assert len(list(run_directory.glob("weights/*"))) == 6
    assert bucket.get_file_info("lab/run/.lock").type == fs.FileType.NotFound


def test_a_second_driver_is_rejected_until_the_lock_is_released(bucket):
    with (
        lock_run_directory("s3://lab/busy"),
        pytest.raises(InputError, match="Another search is using s3://lab/busy"),
    ):
        lock_run_directory("s3://lab/busy").__enter__()
    with lock_run_directory("s3://lab/busy") as store:
        assert store.path.is_dir()


def test_a_driver_cannot_write_after_losing_its_lease(bucket, monkeypatch):
    monkeypatch.setattr("search.storage.lease.RENEWAL_SECONDS", 0.05)
    with lock_run_directory("s3://lab/taken") as store:
        while not store.lease.lost.wait(0.1):
            write_object(bucket, "lab/taken/.lock", "another 0")
        (store.path / "run.json").write_text("{}")
        with pytest.raises(InputError, match="Another search"):
            store.sync_changes()


@pytest.mark.parametrize(
    "name", ["my cells", "Zellkörper 细胞", "run#2", "a?region=b", "50%", "a%20b", "a+b"]
)
def test_keys_are_literal(bucket, name):
    with lock_run_directory(f"s3://lab/literal/{name}") as store:
        (store.path / name).mkdir()
        (store.path / name / "a.txt").write_text("content")
        store.sync_changes()
    assert bucket.get_file_info(f"lab/literal/{name}/{name}/a.txt").size == 7
    with download_data(f"s3://lab/literal/{name}/") as directory:
        assert (directory / name / "a.txt").read_text() == "content"


def test_a_sheet_is_downloaded_with_its_directory(bucket):
    write_object(bucket, "lab/sheet/labels.csv", "path,label")
    write_object(bucket, "lab/sheet/images/a.png", "pixels")
    with download_data("s3://lab/sheet/labels.csv") as table:
        assert (table.read_text(), (table.parent / "images/a.png").read_text()) == ("path,label", "pixels")


@pytest.mark.parametrize(
    ("data", "out", "message"),
    [
        ("s3://lab/nothing", "s3://lab/a", "s3://lab/nothing does not exist"),
        ("s3://lab/stripes", "s3://no/a", "bucket"),
    ],
)
def test_an_invalid_address_is_an_input_error(bucket, command, data, out, message):
    result = command("search.run", data, "--out", out)
    assert result.returncode == 2
    assert message in result.stderr
