"""A repository of the Hub, served on the loopback interface to the Hub's own client."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import huggingface_hub
from huggingface_hub import constants

COMMIT = "c" * 40


class Repository(BaseHTTPRequestHandler):
    def do_GET(self):
        files, path = self.server.files, unquote(urlsplit(self.path).path)
        name = path.partition("/resolve/")[2].partition("/")[2]
        self.server.requests.append(path)
        if status := self.server.fault(path):
            self.answer(status, b"")
        elif self.server.name not in path:
            self.answer(404, b"", "RepoNotFound")
        elif "/tree/" in path:
            entries = [{"type": "file", "path": each, "size": len(files[each]), "oid": COMMIT} for each in files]
            self.answer(200, json.dumps(entries).encode())
        elif path.startswith("/api/"):
            about = {"id": self.server.name, "sha": COMMIT, "siblings": [{"rfilename": each} for each in files]}
            self.answer(200, json.dumps(about).encode())
        elif self.server.is_gated:
            self.answer(401, b"", "GatedRepo")
        elif name in files:
            self.server.fetched += [name] * (self.command == "GET")
            self.answer(200, files[name])
        else:
            self.answer(404, b"", "EntryNotFound")

    do_HEAD = do_GET

    def answer(self, status, body, error=""):
        self.send_response(status)
        tag = hashlib.sha256(self.path.encode()).hexdigest()
        headers = {"Content-Length": len(body), "ETag": tag, "X-Repo-Commit": COMMIT, "X-Error-Code": error}
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        """Into a command's own output, it would."""


@contextmanager
def serving(name, files, cache, monkeypatch):
    """The server's `fault` gives the status that a path fails with, if any. The client does not pause between tries."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Repository) as server:
        vars(server).update(name=name, files=files, fetched=[], requests=[], is_gated=False, fault=lambda path: None)
        address = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        settings = {"ENDPOINT": address, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
        for name, value in (settings | {"HF_HUB_CACHE": str(cache)}).items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", address)
        monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(sleep=lambda seconds: None))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
