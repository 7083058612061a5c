import shutil
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from tinsmith.diffusion.components import Loader
from tinsmith.diffusion.data.dataset import crop_examples
from tinsmith.diffusion.data.encodings import Encodings
from tinsmith.diffusion.data.folder import Reading, read_examples
from tinsmith.diffusion.pipeline import open_pipeline
from tinsmith.diffusion.task import Batches
from tinsmith.errors import UsageError

from support import pipelines
from support.pipelines import with_weight


class Cached:
    """One image, as a run would cache and read it."""

    def __init__(self, model, folder, resolution=pipelines.SIZE, **loading):
        self.notes, self.cache = [], folder.with_name("entries")
        (self.row,) = crop_examples(read_examples(folder, Reading())[0], resolution, 2)
        loader = replace(Loader(open_pipeline(str(model)), torch.device("cpu"), torch.float32), **loading)
        self.batches = Batches(Encodings(loader, self.cache))
        with self._noting():
            self.batches.prepare([self.row])

    @contextmanager
    def _noting(self):
        with (
            mock.patch("tinsmith.diffusion.data.encodings.note", self.notes.append),
            mock.patch("tinsmith.data.entries.note", self.notes.append),
        ):
            yield

    def step_input(self):
        with self._noting():
            (inputs,) = self.batches.for_training([(self.row, 0)], 0, 1)
        return torch.cat([inputs.noisy.flatten(), inputs.texts["text_encoder"]["states"].flatten()])

    def entry_with(self, name):
        (path,) = (path for path in self.cache.iterdir() if name in load_file(path))
        return path


@pytest.fixture
def folder(tmp_path):
    return pipelines.write_images(tmp_path / "photos", [(40, 40)])


def set_first(value):
    def damage(path, name):
        tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
        tensors[name].view(-1)[0] = value
        save_file(tensors, path)

    return damage


@pytest.mark.parametrize("in_mid_run", [False, True])
@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("mean", set_first(torch.nan), "is not finite"),
        ("states", set_first(torch.inf), "is not finite"),
        ("mean", set_first(7.0), "has changed since it was written"),
        ("mean", lambda path, _: path.write_bytes(path.read_bytes()[:-9]), "is cut short"),
        ("states", lambda path, _: path.write_bytes(b""), "is cut short"),
    ],
)
def test_a_damaged_entry_is_named_and_made_again(name, damage, message, in_mid_run, saved, folder):
    cached = Cached(saved("sd"), folder)
    expected = cached.step_input()
    damage(cached.entry_with(name), name)
    cached = cached if in_mid_run else Cached(saved("sd"), folder)
    assert torch.equal(cached.step_input(), expected)
    assert sum(f"0.png {message}" in note for note in cached.notes) == 1


def test_the_cache_is_keyed_on_content_and_settings(saved, folder, tmp_path):
    def encoded(*args, **kwargs):
        return [note.rpartition(" ")[2] for note in Cached(*args, **kwargs).notes]

    model, before = saved("sd"), Cached(saved("sd"), folder).step_input()
    assert encoded(shutil.copytree(model, tmp_path / "moved"), shutil.copytree(folder, tmp_path / "copy")) == []
    assert encoded(model, folder, resolution=16) == encoded(model, folder, vae_dtype="bf16") == ["vae"]
    retrained = with_weight(model, tmp_path / "other", "vae", "quant_conv.bias", torch.Tensor.neg_)
    assert encoded(retrained, folder) == ["vae"]
    pipelines.image(5).save(folder / "0.png")
    assert not torch.equal(Cached(model, folder).step_input(), before)
    (folder / "0.txt").write_text("another caption")
    assert encoded(model, folder) == ["text_encoder"]


def test_an_image_that_is_edited_in_mid_run_never_stands_in_for_the_old_one(saved, folder):
    cached = Cached(saved("sd"), folder)
    cached.entry_with("mean").unlink()
    pipelines.image(5).save(folder / "0.png")
    with pytest.raises(UsageError, match=r"0\.png has changed"):
        cached.step_input()


def test_a_latent_that_overflows_fp16_is_redone_in_fp32(saved, folder, tmp_path):
    loud = with_weight(saved("sd"), tmp_path / "loud", "vae", "encoder.conv_in.bias", lambda bias: bias.mul_(1e6))
    cached = Cached(loud, folder, vae_dtype="fp16")
    assert any("0.png is not finite in 16 bits" in note for note in cached.notes)
    assert torch.equal(cached.step_input(), Cached(loud, folder).step_input())


def test_a_latent_that_is_bad_in_fp32_too_names_the_image_and_is_not_kept(saved, folder, tmp_path):
    broken = with_weight(saved("sd"), tmp_path / "nan", "vae", "quant_conv.bias", lambda bias: bias.fill_(torch.nan))
    with pytest.raises(UsageError, match=r"0\.png is not finite, even in fp32"):
        Cached(broken, folder, vae_dtype="bf16")
    assert not list((tmp_path / "entries").glob("*"))


@pytest.mark.parametrize(
    ("family", "trained", "fingerprint"),
    [
        ("sd", [], "4f805b16e9c18e1142fe4d3b86dfb4df72e34d7f5c4b45d140cfd235058b5016"),
        ("sdxl", ["text_encoder"], "72f5ea763831e1c58bcea00ede0cb5ce6598d6a053cfdd7157616ac4b03696fb"),
        ("flux", [], "9c9864f2b099fbc6c332687c64fecd65390f909f18e3b75a3239e6fa7d53e2f0"),
    ],
)
def test_the_fingerprint_is_the_one_in_existing_checkpoints(family, trained, fingerprint, saved, tmp_path):
    """Files of fixed bytes take the place of those that change with the libraries' versions."""
    model = shutil.copytree(saved(family), tmp_path / "model")
    for weights in model.glob("*/*.safetensors"):
        weights.write_text(weights.parent.name)
        weights.with_name("config.json").write_text('{"vocab_size": 99, "_private": 1}')
    Image.new("RGB", (70, 35), "red").save(tmp_path / "red.bmp")
    rows = crop_examples(read_examples(tmp_path, Reading("a dog"))[0], 32, 4)
    loader = Loader(open_pipeline(str(model)), torch.device("cpu"), torch.bfloat16, "nf4")
    assert Batches(Encodings(loader, tmp_path / "entries"), trained).fingerprint(rows) == fingerprint
