"""gs:// addresses, against a loopback mock of the parts of the GCS JSON API that Arrow calls."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, unquote, urlsplit

import pytest

from search.storage.backend import download_data, lock_run_directory
from tasks.runtime.errors import InputError

BUCKET = "gs://anonymous@lab"  # Anonymous, so that the client does not look for a metadata server.


class GcsHandler(BaseHTTPRequestHandler):
    """One bucket with a flat namespace. Like GCS, it lists no implicit directories."""

    protocol_version = "HTTP/1.1"

    def handle_request(self):
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        objects = self.server.objects
        key = unquote(url.path.partition("/o/")[2])
        if "/b/lab" not in url.path:
            self.send_reply(404, {"error": {"code": 404, "message": "The specified bucket does not exist."}})
        elif self.command == "POST":
            key = query.get("name") or json.loads(body)["name"]
            self.server.uploads[key] = b""
            self.send_reply(
                200, {}, Location=f"http://{self.headers['Host']}/upload/b/lab/o/{quote(key, '')}"
            )
        elif self.command == "PUT":
            self.receive_chunk(key, body)
        elif url.path.endswith("/b/lab"):
            self.send_reply(200, {"name": "lab"})
        elif not key:
            keys = [key for key in sorted(objects) if key.startswith(query.get("prefix", ""))]
            self.send_reply(200, {"items": [self.describe_object(key) for key in keys]})
        elif key not in objects:
            self.send_reply(404, {"error": {"code": 404, "message": "No such object"}})
        elif self.command == "DELETE":
            del objects[key]
            self.send_reply(204, b"")
        else:
            self.send_reply(200, objects[key] if query.get("alt") == "media" else self.describe_object(key))

    do_GET = do_POST = do_PUT = do_DELETE = handle_request

    def receive_chunk(self, key, chunk):
        uploads = self.server.uploads
        uploads[key] += chunk
        if self.headers["Content-Range"].endswith("/*"):  # Only the last chunk states the total size.
            self.send_reply(308, b"", Range=f"bytes=0-{len(uploads[key]) - 1}")
        else:
            self.server.objects[key] = uploads.pop(key)
            self.send_reply(200, self.describe_object(key))

    def describe_object(self, key):
        return {"bucket": "lab", "name": key, "size": str(len(self.server.objects[key])), "generation": "1"}

    def send_reply(self, status, content, **headers):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def objects(monkeypatch):
    """The bucket's content by key."""
    with ThreadingHTTPServer(("127.0.0.1", 0), GcsHandler) as server:
        server.objects = {}
        server.uploads = {}
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("CLOUD_STORAGE_EMULATOR_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server.objects
        server.shutdown()


def read_files(directory):
    files = [file for file in directory.rglob("*") if file.is_file()]
    return {file.relative_to(directory).as_posix(): file.read_bytes() for file in files}


@pytest.mark.parametrize(
    "name", ["cells", "my cells", "Zellkörper 细胞", "run#2", "a?scheme=b", "50%", "a%20b"]
)
def test_data_with_subdirectories_is_copied_from_a_literal_key(objects, name):
    expected = {"a/0.png": b"0", f"b/{name}/1.png": b"1", "b/2.gz": b"not gzip", "b/empty": b""}
    objects |= {f"{name}/{key}": content for key, content in expected.items()}
    objects |= {f"{name}/": b"", f"{name}/a/": b"", f"{name}2/a/3.png": b"3"}  # Two markers and a sibling.
    with download_data(f"{BUCKET}/{name}") as directory:
        assert directory.name == name
        assert read_files(directory) == expected


def test_a_sheet_at_the_bucket_root_is_copied_with_its_images(objects):
    objects |= {"labels.csv": b"path,label", "images/a/0.png": b"0"}
    with download_data(f"{BUCKET}/labels.csv") as table:
        assert read_files(table.parent) == objects


def test_a_run_directory_is_restored_after_its_driver_was_killed(objects, monkeypatch):
    monkeypatch.setattr("search.storage.lease.RENEWAL_SECONDS", 0.05)
    with lock_run_directory(f"{BUCKET}/runs/my run#2") as store:
        (store.path / "logits").mkdir()
        for name in "run.json", "logits/a.parquet", "logits/b.parquet":
            (store.path / name).write_text(name)
            store.upload_files(store.path / name)
        store.delete_file(store.path / "logits/b.parquet")
        store.delete_file(store.path / "logits/absent.parquet")
    assert objects.keys() == {"runs/my run#2/run.json", "runs/my run#2/logits/a.parquet"}
    objects["runs/my run#2/.lock"] = b"0123456789abcdef 7"
    with lock_run_directory(f"{BUCKET}/runs/my run#2") as store:
        assert read_files(store.path) == {"run.json": b"run.json", "logits/a.parquet": b"logits/a.parquet"}


def test_a_second_driver_is_rejected(objects):
    with lock_run_directory(f"{BUCKET}/run"), pytest.raises(InputError, match="Another search is using"):
        lock_run_directory(f"{BUCKET}/run").__enter__()


def test_a_lock_file_of_another_program_is_preserved(objects):
    objects["run/.lock"] = b"\xff user data"
    with pytest.raises(InputError, match="is not the lock file of a search"):
        lock_run_directory(f"{BUCKET}/run").__enter__()
    assert objects == {"run/.lock": b"\xff user data"}


@pytest.mark.parametrize(
    ("keys", "address", "message"),
    [
        ([], "/cells", "does not exist"),
        ([], "/cells/..", "not a valid address"),
        ([], "//cells", "not a valid address"),
        ([], "?scheme=http", "not a valid address"),
        (["cells/../a.png"], "/cells", "points outside lab/cells"),
        (["cells/a", "cells/a/0.png"], "/cells", "Cannot copy the object lab/cells/a"),
    ],
)
def test_an_unusable_address_or_key_is_an_input_error(objects, keys, address, message):
    objects |= dict.fromkeys(keys, b"0")
    with pytest.raises(InputError, match=message):
        download_data(BUCKET + address).__enter__()


def test_a_search_resumes_without_training(objects, stripes, tiny, command, monkeypatch):
    objects |= {f"my cells/{key}": content for key, content in read_files(stripes).items()}
    arguments = f"{BUCKET}/my cells", "--out", f"{BUCKET}/run#2", "--config", tiny, "--backbones", "resnet18"
    result = command("search.run", *arguments)
    assert result.returncode == 0, result.stderr
    assert sum(key.startswith("run#2/logits/") for key in objects) == 2
    expected = json.loads(objects.pop("run#2/ensemble.json"))["members"]
    monkeypatch.setattr("ray.init", lambda *_, **__: pytest.fail("Ray was started for a complete run"))
    result = command("search.run", *arguments)
    assert result.returncode == 0, result.stderr
    assert json.loads(objects["run#2/ensemble.json"])["members"] == expected
