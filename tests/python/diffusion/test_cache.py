import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tinsmith.diffusion.batches import Batches
from tinsmith.diffusion.components import Loader
from tinsmith.diffusion.data.dataset import frame_examples
from tinsmith.diffusion.data.encodings import Encodings
from tinsmith.diffusion.data.entries import EntryCache
from tinsmith.diffusion.data.folder import read_examples
from tinsmith.diffusion.pipeline import open_pipeline
from tinsmith.errors import UsageError

from support import pipelines
from support.pipelines import with_weight


class Cached:
    """One picture, as a run would cache and read it."""

    def __init__(self, model, folder, resolution=pipelines.SIZE, **loading):
        self.notes, self.cache = [], folder.with_name("entries")
        (self.row,) = frame_examples(read_examples(folder, None)[0], resolution, 2)
        loader = replace(Loader(open_pipeline(str(model)), torch.device("cpu"), torch.float32), **loading)
        self.batches = Batches(Encodings(loader, EntryCache(self.cache), self.notes.append), ())
        self.batches.prepare([self.row])

    def step_input(self):
        (inputs,) = self.batches.inputs([(self.row, self.batches.for_training(self.row, 0, 1, 0))])
        return torch.cat([inputs.noisy.flatten(), inputs.texts["text_encoder"]["states"].flatten()])

    def entry_with(self, name):
        (path,) = (path for path in self.cache.iterdir() if name in load_file(path))
        return path


@pytest.fixture
def folder(tmp_path):
    return pipelines.write_pictures(tmp_path / "photos", [(40, 40)])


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
    pipelines.picture(5).save(folder / "0.png")
    assert not torch.equal(Cached(model, folder).step_input(), before)
    (folder / "0.txt").write_text("another caption")
    assert encoded(model, folder) == ["text_encoder"]


def test_an_image_that_is_edited_in_mid_run_never_stands_in_for_the_old_one(saved, folder):
    cached = Cached(saved("sd"), folder)
    cached.entry_with("mean").unlink()
    pipelines.picture(5).save(folder / "0.png")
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
