"""The diffusion benchmarks, at a tiny size."""

import pytest

from tinsmith.bench.diffusion import adapters, architectures, random_models, runs
from tinsmith.diffusion.pipeline import open_pipeline

from support import pipelines


@pytest.mark.parametrize("name", architectures.PARAMETERS)
def test_an_architecture_has_its_published_size(tmp_path, name):
    pipeline = open_pipeline(str(architectures.write_configurations(name, tmp_path)))
    shapes = random_models.RandomWeights("meta", pipeline, pipeline.denoiser).shapes
    assert sum(shape.numel() for shape in shapes.values()) == architectures.PARAMETERS[name]


def test_a_cpu_is_told_why_it_gets_no_figures(bench):
    assert bench("diffusion")[0]["note"] == "skipped: at these sizes it needs a GPU"


def shrink(monkeypatch, name, family):
    pipeline = pipelines.pipeline(family)

    def write_configurations(_, folder):
        pipeline.save_pretrained(folder)
        for path in folder.rglob("*.safetensors"):
            path.unlink()
        return folder

    denoiser = pipeline.components.get("unet") or pipeline.transformer
    monkeypatch.setattr(random_models, "write_configurations", write_configurations)
    monkeypatch.setattr(random_models, "PARAMETERS", {name: denoiser.num_parameters()})


def test_an_adapter_is_timed_in_a_whole_run_and_beside_its_peer(bench, monkeypatch):
    shrink(monkeypatch, "z_image", "z_image")
    monkeypatch.setattr(adapters, "_DEVICES", ("cpu",))
    monkeypatch.setattr(adapters, "_SIDE", pipelines.SIZE)
    monkeypatch.setattr(adapters, "configure_allocators", id)
    monkeypatch.setattr(adapters, "in_subprocess", lambda function, *arguments: function(*arguments))
    (whole,), (step,) = (each["rows"] for each in bench("diffusion_adapters", "--only", "Z-Image", "--steps", 1))
    assert (whole["note"], step["note"]) == ("", "")
    assert min(whole["figures"]["s a step"], step["figures"]["x"]) > 0


def test_both_stacks_train_on_random_weights(bench, monkeypatch):
    shrink(monkeypatch, "sd21", "sd-v")
    monkeypatch.setattr(runs, "_DEVICES", ("cpu",))
    monkeypatch.setattr(runs, "_SD", {"resolution": pipelines.SIZE, "batch_size": 1})
    monkeypatch.setattr(runs, "_STEPS", 1)
    monkeypatch.setattr(runs, "GIB", 1)
    ours, peer = bench("diffusion", "--only", "SD 2.1")[0]["rows"]
    assert (ours["note"], peer["note"]) == ("", "")
    assert "GiB planned" in ours["figures"]
