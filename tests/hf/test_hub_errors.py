"""The tests of pretrained models skip for a missing model, and fail on any other error."""

import http.server
import threading

import pytest
from huggingface_hub import constants

from tests.hf import test_pretrained

pytestmark = pytest.mark.versions


@pytest.mark.parametrize(
    ("status", "headers", "offline", "expected"),
    [
        (404, {"X-Error-Code": "RepoNotFound"}, False, pytest.skip.Exception),
        (403, {}, True, pytest.skip.Exception),
        (403, {}, False, OSError),
        (200, {}, False, OSError),  # a response without the file's metadata
    ],
)
def test_only_a_missing_model_skips(status, headers, offline, expected, monkeypatch, tmp_path):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(status)
            for header in {"Content-Length": "0", **headers}.items():
                self.send_header(*header)
            self.end_headers()

        do_GET = do_HEAD

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        try:
            with pytest.raises((OSError, pytest.skip.Exception)) as raised:
                test_pretrained.pretrained.__wrapped__("google-bert/bert-base-uncased")
        finally:
            server.shutdown()
    assert isinstance(raised.value, expected)
