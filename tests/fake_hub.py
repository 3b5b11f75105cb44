"""A stand-in for the Hugging Face hub on the loopback address, for the real client to talk to."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append(self.path)
        repository, _, rest = self.path[1:].partition("/resolve/")
        content = self.server.files.get((repository, rest.partition("/")[2]))
        if content is None:
            status, headers = 404, self.server.not_found_headers
        else:
            digest = hashlib.sha1(content).hexdigest()
            status, headers = 200, {"ETag": digest, "X-Repo-Commit": "0" * 40}
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content or b"")}).items():
            self.send_header(name, value)
        self.end_headers()
        return content or b""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """An empty hub and an empty cache. `hub.files` maps (repository, file name) to bytes."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.not_found_headers, server.requests = {}, {}, []
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
