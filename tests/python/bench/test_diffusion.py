"""The diffusion benchmarks, at a tiny size."""

import pytest

from tinsmith.bench.diffusion import architectures, runs
from tinsmith.diffusion.pipeline import open_pipeline

from support import pipelines


@pytest.mark.parametrize("name", architectures.PARAMETERS)
def test_an_architecture_has_its_published_size(tmp_path, name):
    pipeline = open_pipeline(str(architectures.write_configurations(name, tmp_path)))
    shapes = runs._RandomWeights("meta", pipeline, pipeline.denoiser).shapes
    assert sum(shape.numel() for shape in shapes.values()) == architectures.PARAMETERS[name]


def test_a_cpu_is_told_why_it_gets_no_figures(bench):
    assert bench("diffusion")[0]["note"] == "skipped: at these sizes it needs a GPU"


def test_both_stacks_train_on_random_weights(bench, monkeypatch):
    pipeline = pipelines.pipeline("sd-v")

    def write_configurations(_, folder):
        pipeline.save_pretrained(folder)
        for path in folder.rglob("*.safetensors"):
            path.unlink()
        return folder

    monkeypatch.setattr(runs, "write_configurations", write_configurations)
    monkeypatch.setattr(runs, "PARAMETERS", {"sd21": pipeline.unet.num_parameters()})
    monkeypatch.setattr(runs, "_DEVICES", ("cpu",))
    monkeypatch.setattr(runs, "_SD", {"resolution": pipelines.SIZE, "batch_size": 1})
    monkeypatch.setattr(runs, "_STEPS", 1)
    monkeypatch.setattr(runs, "GIB", 1)
    ours, peer = bench("diffusion", "--only", "SD 2.1")[0]["rows"]
    assert (ours["note"], peer["note"]) == ("", "")
    assert "GiB planned" in ours["figures"]
