"""Ollama's and llama.cpp's servers, each a test's own on the loopback address."""

import json
import os
import socket
import subprocess
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from pathlib import Path

from support.consumers import run

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Client:
    prefix = ""

    def __init__(self):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.environment = {"PATH": os.environ["PATH"]}

    def ask(self, path, **request):
        body = json.dumps(request).encode() if request else None
        url, headers = f"http://127.0.0.1:{self.port}/{self.prefix}{path}", {"Content-Type": "application/json"}
        try:
            with _DIRECT.open(urllib.request.Request(url, body, headers), timeout=120) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            raise AssertionError(error.read().decode()) from None


class Ollama(Client):
    prefix = "api/"

    def create(self, name, folder):
        run("ollama", "create", name, "-f", Path(folder, "Modelfile"), env=self.environment)

    def chat(self, name, messages, tokens=12, **request):
        options = {"temperature": 0, "num_predict": tokens, "num_thread": 1}
        return self.ask("chat", model=name, messages=messages, stream=False, options=options, **request)


@contextmanager
def _serving(client, command, log, ready):
    with log.open("w") as output:
        server = subprocess.Popen(command, env=client.environment, stdout=output, stderr=output)
    try:
        for _ in range(1200):
            assert server.poll() is None, log.read_text(errors="replace")[-2000:]
            try:
                client.ask(ready)
                break
            except (OSError, AssertionError):  # it is not listening yet, or is still loading
                time.sleep(0.05)
        yield client
    finally:
        server.terminate()
        server.wait(60)


def serving_ollama(folder):
    client = Ollama()
    client.environment |= {"HOME": str(folder), "OLLAMA_HOST": f"127.0.0.1:{client.port}", "OLLAMA_NO_CLOUD": "1"}
    return _serving(client, ["ollama", "serve"], folder / "log", "version")


def serving_llama_cpp(command):
    client = Client()
    client.environment["HOME"] = str(Path.cwd())
    options = f"--host 127.0.0.1 --port {client.port} --offline --no-warmup --fit off --threads 1 --parallel 1"
    return _serving(client, [*command, *options.split()], Path("llama-server.log"), "health")
