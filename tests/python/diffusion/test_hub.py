"""The Hub's own client, against a repository that is served from a folder."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
from huggingface_hub import constants

from tinsmith.integrations.diffusion.files import is_pipeline, open_pipeline

from support.pipelines import edit_json, pixels

NAME, COMMIT = "some/pipeline", "c" * 40
UNET = "unet/diffusion_pytorch_model"
DUPLICATES = ("whole.safetensors", "whole.ckpt", f"{UNET}.bin", f"{UNET}.non_ema.safetensors", "vae_1_0/config.json")


class Repository(BaseHTTPRequestHandler):
    def do_GET(self):
        files, path = self.server.files, unquote(urlsplit(self.path).path)
        name = path.partition("/resolve/")[2].partition("/")[2]
        if NAME not in path:
            self.answer(404, b"", "RepoNotFound")
        elif "/tree/" in path:
            entries = [{"type": "file", "path": each, "size": len(files[each]), "oid": COMMIT} for each in files]
            self.answer(200, json.dumps(entries).encode())
        elif path.startswith("/api/"):
            about = {"id": NAME, "sha": COMMIT, "siblings": [{"rfilename": each} for each in files]}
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


@pytest.fixture
def hub(saved, tmp_path, monkeypatch):
    folder = shutil.copytree(saved("sd"), tmp_path / "repository")
    edit_json(folder / "model_index.json", safety_checker=["stable_diffusion", "StableDiffusionSafetyChecker"])
    files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*.*")}
    files |= dict.fromkeys(DUPLICATES, b"{}") | {f"{UNET}.fp16.safetensors": files[f"{UNET}.safetensors"]}
    files |= {"safety_checker/config.json": b"{}", "safety_checker/model.safetensors": files[f"{UNET}.safetensors"]}
    with ThreadingHTTPServer(("127.0.0.1", 0), Repository) as server:
        vars(server).update(files=files, fetched=[], is_gated=False)
        address = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        settings = {"ENDPOINT": address, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
        for name, value in (settings | {"HF_HUB_CACHE": str(tmp_path / "hub")}).items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", address)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def weights_among(files):
    return sorted(each for each in files if each.endswith((".safetensors", ".bin", ".ckpt")))


def test_each_weight_is_fetched_once_and_only_when_needed(hub, tinsmith_command, photos, generate, monkeypatch):
    tinsmith_command("data", photos, "--model", NAME)
    assert not weights_among(hub.fetched)
    pipeline = open_pipeline(NAME)
    for name in pipeline.family.models:
        pipeline.weight_files(name)
    wanted = ["text_encoder/model", UNET, "vae/diffusion_pytorch_model"]
    assert weights_among(hub.fetched) == [f"{each}.safetensors" for each in wanted]
    assert not set(hub.fetched) & set(DUPLICATES)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert not is_pipeline("some/other")
    assert pixels(generate(NAME, "--steps", 1).out).shape == (24, 32, 3)


@pytest.mark.parametrize("is_cached", [True, False])
def test_a_variant_serves_if_it_is_in_the_cache_or_the_only_one(is_cached, hub):
    if is_cached:
        huggingface_hub.hf_hub_download(NAME, f"{UNET}.fp16.safetensors")
    else:
        del hub.files[f"{UNET}.safetensors"]
    assert [path.name for path in open_pipeline(NAME).weight_files("unet")] == [
        "diffusion_pytorch_model.fp16.safetensors"
    ]
    assert weights_among(hub.fetched) == [f"{UNET}.fp16.safetensors"]


def test_shards_are_those_that_their_index_names(hub):
    shards = [f"{UNET}-0000{number}-of-00002.safetensors" for number in (1, 2)]
    index = {"weight_map": {shard: shard.removeprefix("unet/") for shard in shards}}
    hub.files |= dict.fromkeys(shards, b"{}") | {f"{UNET}.safetensors.index.json": json.dumps(index).encode()}
    del hub.files[f"{UNET}.safetensors"]
    assert len(open_pipeline(NAME).weight_files("unet")) == 2
    assert weights_among(hub.fetched) == shards


def test_a_whole_pipeline_keeps_its_safety_checker(hub, finetune, tmp_path):
    finetune(NAME, tmp_path / "run", "--steps", 1, "--batch-size", 1, "--keep-checkpoints", 0)
    for name in ("safety_checker/config.json", "safety_checker/model.safetensors"):
        assert (tmp_path / "run" / "final" / name).read_bytes() == hub.files[name]


def test_a_gated_or_misspelt_name_is_explained(hub, finetune, generate, tmp_path):
    hub.is_gated = True
    assert "is gated; accept its terms" in finetune(NAME, tmp_path / "run", status=2).err
    assert "check the name and the network" in finetune("some/other", tmp_path / "run", status=2).err
    assert "check the name and the network" in generate("some/other", status=2).err
