"""Unusual checkpoints, and failed downloads from a loopback server."""

import hashlib
import io
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import safetensors.torch
import torch
from huggingface_hub import constants

from tasks.backbones.pretrained import download_weights, read_weights
from tasks.runtime.errors import InputError

STATE = {"weight": torch.full((2, 2), 0.5), "bias": torch.full((2,), 1.5), "count": torch.tensor(3)}


def serialize_state(state):
    torch.save(state, buffer := io.BytesIO())
    return buffer.getvalue()


CHECKPOINT = serialize_state(STATE)


class DownloadHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.request_count += 1
        self.send_response(self.server.status)
        headers = {"Content-Length": len(self.server.body), "ETag": "abc", "X-Repo-Commit": "0" * 40}
        for name, value in (headers | self.server.headers).items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.server.body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    """Replace both the hub and torchvision's server by a loopback server, with empty caches."""
    with HTTPServer(("127.0.0.1", 0), DownloadHandler) as server:
        server.request_count = 0
        server.status = 200
        server.headers = {}
        server.body = b""
        endpoint = f"http://127.0.0.1:{server.server_port}"
        url = f"{endpoint}/alexnet-owt-{hashlib.sha256(CHECKPOINT).hexdigest()[:8]}.pth"
        monkeypatch.setattr(
            "torchvision.models.get_model_weights", lambda _: {"DEFAULT": SimpleNamespace(url=url)}
        )
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr("time.sleep", lambda _: None)  # The backoff between retries.
        monkeypatch.setenv("TORCH_HOME", str(tmp_path))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("backbone", ["resnet18", "alexnet"])
@pytest.mark.parametrize("status", [404, 429, 500])
def test_an_http_error_is_an_input_error(server, backbone, status):
    server.status = status
    with pytest.raises(InputError, match=f"could not be downloaded.*--weights {backbone}=FILE") as raised:
        download_weights(backbone)
    assert server.request_count > 0
    assert "log in" not in str(raised.value)


@pytest.mark.parametrize("status", [401, 403])
def test_a_gated_model_gets_the_login_hint(server, status):
    server.status = status
    server.headers = {"X-Error-Code": "GatedRepo"}
    with pytest.raises(InputError, match="hf auth login"):
        download_weights("resnet18")


@pytest.mark.parametrize("backbone", ["resnet18", "alexnet"])
def test_a_truncated_transfer_is_reported_and_not_cached(server, backbone):
    content = CHECKPOINT if backbone == "alexnet" else safetensors.torch.save(STATE)
    server.headers = {"Content-Length": len(content)}
    with pytest.raises(InputError, match=f"{backbone} could not be downloaded"):
        download_weights(backbone)
    server.body = content
    assert download_weights(backbone)["bias"].tolist() == [1.5, 1.5]


@pytest.mark.parametrize("error", [RuntimeError("CAS error"), OSError()])
def test_any_error_of_the_hub_client_is_an_input_error(server, monkeypatch, error):
    monkeypatch.setattr("tasks.backbones.hub_architecture.hf_hub_download", Mock(side_effect=error))
    with pytest.raises(InputError, match=rf"could not be downloaded \({str(error) or 'OSError'}\)"):
        download_weights("resnet18")


def test_a_timeout_that_overflows_names_its_variable(server, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10**12)
    with pytest.raises(InputError, match="Unset HF_HUB_ETAG_TIMEOUT"):
        download_weights("resnet18")


def test_deleting_the_named_file_repairs_a_damaged_cache(server, tmp_path):
    server.body = b"<html>Proxy error</html>"
    with pytest.raises(InputError, match="cached weights of resnet18 are damaged") as raised:
        download_weights("resnet18")
    path = next(tmp_path.rglob("model.safetensors")).resolve()
    assert f"Delete {path} " in str(raised.value)
    path.unlink()
    server.body = safetensors.torch.save(STATE)
    assert download_weights("resnet18").keys() == STATE.keys()


@pytest.mark.parametrize("name", ["weights.pth", "weights.safetensors"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.float8_e4m3fn])
def test_every_floating_point_type_loads_like_float32(tmp_path, name, dtype):
    state = {key: value.to(dtype) if value.is_floating_point() else value for key, value in STATE.items()}
    (torch.save if name.endswith(".pth") else safetensors.torch.save_file)(state, tmp_path / name)
    weights = read_weights(tmp_path / name)
    np.testing.assert_array_equal(weights["weight"], STATE["weight"].half().numpy(), strict=True)
    np.testing.assert_array_equal(weights["bias"], STATE["bias"].numpy(), strict=True)
    assert weights["count"] == 3


def test_entries_that_are_not_tensors_are_ignored(tmp_path):
    torch.save(STATE | {"epoch": 7}, tmp_path / "weights.pth")
    assert read_weights(tmp_path / "weights.pth").keys() == STATE.keys()


@pytest.mark.filterwarnings("ignore:Validating sparse tensor")
@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({}, "has no tensors"),
        ({"network": STATE}, r"its keys are \['network'\]"),
        ([1, 2], "is neither"),
        (torch.ones(2), "is neither"),
        (torch.nn.Linear(2, 2), "is neither"),
        ({"weight": torch.eye(2).to_sparse()}, "'weight'.*expected dense real values"),
        ({"weight": torch.eye(2, dtype=torch.complex64)}, "expected dense real values"),
        ({"weight": torch.eye(2, device="meta")}, "expected dense real values"),
        ({"weight": 1e6 * torch.eye(2)}, "outside the range of float16"),
        ({"bias": torch.tensor([torch.nan])}, "'bias'.*NaN"),
    ],
)
def test_an_unusable_checkpoint_is_an_input_error(tmp_path, content, message):
    torch.save(content, tmp_path / "weights.pth")
    with pytest.raises(InputError, match=message):
        read_weights(tmp_path / "weights.pth")


@pytest.mark.parametrize("content", [b"", b"hello", b"\x80\x02X", CHECKPOINT[:-40]], ids=len)
def test_a_damaged_checkpoint_is_an_input_error(tmp_path, content):
    (tmp_path / "weights.pth").write_bytes(content)
    with pytest.raises(InputError, match=r"weights\.pth is neither"):
        read_weights(tmp_path / "weights.pth")
