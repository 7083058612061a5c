"""Single-file checkpoints. diffusers' loader is the oracle of those written, and they are then the ones to read."""

import functools
import json
import shutil

import diffusers
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tinsmith.bench.diffusion.architectures import write_configurations
from tinsmith.diffusion.components import Loader
from tinsmith.diffusion.export import export_single_file
from tinsmith.diffusion.families import FAMILIES
from tinsmith.diffusion.pipeline import open_pipeline
from tinsmith.diffusion.single_files import SingleFile
from tinsmith.errors import UsageError
from tinsmith.models.merging import merge_weights

from support import pipelines
from support.image_adapters import trained
from support.loopback_hub import serving
from support.pipelines import pixels

CPU = torch.device("cpu")
MARKS = {"v_pred": torch.empty(0), "ztsnr": torch.empty(0)}


@pytest.fixture(scope="module")
def exported(saved, tmp_path_factory):
    @functools.cache
    def file_of(family):
        out = tmp_path_factory.mktemp("single") / f"{family}.safetensors"
        export_single_file(open_pipeline(str(saved(family))), out, None, CPU)
        return out

    return file_of


@pytest.fixture
def foreign(exported, saved, tmp_path):
    """As other programs write one: with no configurations in it. Unless `alone`, its pipeline is beside it."""

    def file_of(family, change=dict, *, alone=False):
        save_file(change(load_file(exported(family))), path := tmp_path / "civitai.safetensors")
        if not alone:
            path.with_suffix(".pipeline").symlink_to(saved(family))
        return path

    return file_of


def assert_loads_as(path, folder):
    ours, theirs = (Loader(open_pipeline(str(each)), CPU, torch.float32) for each in (path, folder))
    for name in theirs.pipeline.models:
        torch.testing.assert_close(ours.load(name).state_dict(), theirs.load(name).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("family", ["sd", "sd-v", "sdxl", "flux"])
def test_diffusers_reads_an_export_as_the_model_that_was_trained(family, tinsmith_command, tmp_path, monkeypatch):
    made = pipelines.pipeline(family)
    if family == "sdxl":  # its loader tells the two encoders apart by their widths
        made.text_encoder = pipelines.clip(transformers.CLIPTextModel, width=8)
    made.save_pretrained(base := tmp_path / "base")
    loaded = trained(base, tmp_path / "run" / "final", method="lora")
    out = tmp_path / "merged.safetensors"
    tinsmith_command("export", tmp_path / "run", "--format", "single-file", "--out", out, "--device", "cpu")
    assert ("v_pred" in load_file(out)) == (family == "sd-v")
    if family == "flux":  # it takes every Flux to have the published width
        monkeypatch.setattr(torch, "split", lambda x, sizes, dim: x.split([n * len(x) // sum(sizes) for n in sizes]))
    theirs = type(made).from_single_file(str(out), config=str(base), local_files_only=True)
    for name in loaded.pipeline.models:
        expected = merge_weights(loaded.models[name]) if name in loaded.models else made.components[name]
        torch.testing.assert_close(theirs.components[name].state_dict(), expected.state_dict())


@pytest.mark.parametrize("family", ["flux2", "z_image", "qwen_image"])
def test_and_so_it_reads_a_transformer_that_is_alone_in_its_file(family, exported, saved):
    expected = pipelines.pipeline(family).transformer
    options = {"config": str(saved(family)), "subfolder": "transformer", "local_files_only": True}
    theirs = type(expected).from_single_file(str(exported(family)), **options)
    torch.testing.assert_close(theirs.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("architecture", "origin"),
    [
        ("klein", "black-forest-labs/FLUX.2-klein-base-4B"),
        ("z_image", "Tongyi-MAI/Z-Image"),
        ("qwen_image", "Qwen/Qwen-Image"),
        ("flux", "black-forest-labs/FLUX.1-dev"),
    ],
)
def test_one_family_knows_a_published_file(architecture, origin, tmp_path):
    pipeline = open_pipeline(str(write_configurations(architecture, tmp_path)))
    parts = pipeline.layout.parts(pipeline.empty_component("transformer", torch.float32))
    tensors = {key: torch.empty(each[0].shape, device="meta") for key, each in parts.items()}
    assert [found for family in FAMILIES.values() if (found := family.origin(tensors))] == [origin]


@pytest.mark.parametrize("family", ["flux2", "qwen_image"])
def test_a_file_that_comfyui_has_saved_is_read(family, foreign, saved):
    def change(file):
        prefix = "model.diffusion_model."
        return {prefix + key.removeprefix(prefix).replace(".scale", ".weight"): each for key, each in file.items()}

    assert_loads_as(foreign(family, change), saved(family))


@pytest.mark.parametrize("family", [name for name, family in FAMILIES.items() if family.layout])
def test_a_file_is_read_as_the_pipeline_that_it_holds(family, foreign, saved):
    assert_loads_as(foreign(family), saved(family))


def test_an_export_opens_by_itself_and_becomes_a_folder_again(exported, saved, generate, tinsmith_command, tmp_path):
    tinsmith_command("export", exported("sd-v"), "--out", tmp_path / "folder", "--device", "cpu")
    expected = pipelines.sampled_by_diffusers(saved("sd-v"))
    assert abs(pixels(generate(exported("sd-v")).out) - expected).max() <= 1
    assert (pipelines.sampled_by_diffusers(tmp_path / "folder") == expected).all()


@pytest.mark.parametrize(
    ("family", "origin", "kept"),
    [
        ("sd", "stable-diffusion-v1-5/stable-diffusion-v1-5", ""),
        ("sdxl", "stabilityai/stable-diffusion-xl-base-1.0", ""),
        ("flux", "black-forest-labs/FLUX.1-dev", "model.diffusion_model."),
    ],
)
def test_only_what_a_file_lacks_comes_from_the_hub(family, origin, kept, foreign, saved, tmp_path, monkeypatch):
    path = foreign(family, lambda file: {k.removeprefix(kept): v for k, v in file.items() if kept in k}, alone=True)
    files = {each.relative_to(saved(family)).as_posix(): each.read_bytes() for each in saved(family).rglob("*.*")}
    with serving(origin, files, tmp_path / "hub", monkeypatch) as hub:
        hub.is_gated = True
        with pytest.raises(UsageError, match=f"needs the configurations and tokenizers of {origin}.*civitai.pipeline"):
            open_pipeline(str(path))
        hub.is_gated = False
        assert_loads_as(path, saved(family))
    weights = {each.partition("/")[0] for each in hub.fetched if each.endswith(".safetensors")}
    assert weights == ({"vae", "text_encoder", "text_encoder_2"} if kept else set())


def test_the_oddities_of_merged_files_are_read(foreign, saved):
    def change(file):
        file[f"{key}.weight"] = file.pop(key).t().contiguous()
        file["lora_te_text_model_encoder_layers_0_mlp_fc1.lora_up.weight"] = torch.ones(2, 2)
        return {name.replace("transformer.text_model.", "transformer."): each for name, each in file.items()}

    key = "conditioner.embedders.1.model.text_projection"
    assert_loads_as(foreign("sdxl", change), saved("sdxl"))


@pytest.mark.parametrize(("spread", "ending"), [(0.12, "2-1"), (0.06, "2-1-base")])
def test_the_second_versions_target_is_told_by_its_weights(spread, ending, foreign):
    biases = {
        "model.diffusion_model.output_blocks.11.1.transformer_blocks.0.norm1.bias": torch.tensor([spread, -spread])
    }
    assert SingleFile(foreign("sd-v", lambda file: file | biases, alone=True)).origin.endswith(ending)


def test_fp8_weights_are_read_with_their_scales(foreign, exported):
    key = "model.diffusion_model.txt_in"
    narrow = (load_file(exported("flux"))[f"{key}.weight"] * 4).to(torch.float8_e4m3fn)
    path = foreign("flux", lambda file: file | {f"{key}.weight": narrow, f"{key}.scale_weight": torch.tensor(0.25)})
    model = Loader(open_pipeline(str(path)), CPU, torch.float32).load("transformer")
    assert torch.equal(model.context_embedder.weight, narrow.float() / 4)


@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_files_marks_set_the_target_and_reach_the_export(method, foreign, finetune, tinsmith_command, tmp_path):
    path, run, out = foreign("sd", lambda file: file | MARKS), tmp_path / "run", tmp_path / "tuned.safetensors"
    clean, noise = torch.randn(2, 4, 8, 8, generator=torch.Generator().manual_seed(0))
    last = open_pipeline(str(path)).noise_adder()(clean, noise, 1.0)
    torch.testing.assert_close((last.noisy, last.target), (noise, -clean))
    assert "target is v, with zero terminal SNR" in finetune(path, run, "--method", method, "--steps", 1).err
    tinsmith_command("export", run, "--format", "single-file", "--out", out, "--device", "cpu")
    assert load_file(out).keys() == load_file(path).keys()
    if method == "full":
        assert diffusers.DiffusionPipeline.from_pretrained(run / "final").scheduler.alphas_cumprod[-1] == 0


def test_a_given_prediction_stays_with_the_adapter_when_it_moves(foreign, finetune, tinsmith_command, saved, tmp_path):
    (before := tmp_path / "before").mkdir()
    path = foreign("sdxl")
    for each in (path.with_suffix(".pipeline"), path):
        path = each.rename(before / each.name)
    assert json.loads(tinsmith_command("plan", "--model", path, "--resolution", 16, "--json").out)["fits"]
    assert "target is v\n" in finetune(path, before / "run", "--method", "lora", "--steps", 1, "--prediction", "v").err
    assert open_pipeline(shutil.move(before, tmp_path / "after") / "run").prediction() == "v_prediction"
    assert "has no meaning for Flux" in finetune(saved("flux"), tmp_path / "run", "--prediction", "v", status=2).err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model.diffusion_model.input_blocks.0.0.weight": torch.zeros(8, 9, 3, 3)}, "other shapes"),
        ({"model.diffusion_model.middle_block.3.proj.weight": torch.zeros(2, 2)}, "has no place for"),
        ({"first_stage_model.quant_conv.bias": None}, "it lacks first_stage_model.quant_conv.bias"),
        ({"edm_mean": torch.zeros(4)}, "trained with EDM"),
    ],
)
def test_a_file_of_another_kind_is_refused(change, message, foreign):
    path = foreign("sd", lambda file: {key: each for key, each in (file | change).items() if each is not None})
    with pytest.raises(UsageError, match=message):
        open_pipeline(str(path))


def test_a_file_that_is_no_checkpoint_is_refused(generate, tmp_path):
    save_file({"x": torch.zeros(9)}, path := tmp_path / "other.safetensors")
    assert "is no checkpoint of" in generate(path, status=2).err
    path.write_bytes(path.read_bytes()[:-1])
    assert "cannot read" in generate(path, status=2).err


@pytest.mark.parametrize("name", ["gone.safetensors", "models/gone.safetensors", "no/such/gone.safetensors"])
def test_a_file_that_is_not_there_is_not_sought_on_the_hub(name, finetune, generate, tmp_path, monkeypatch):
    (tmp_path / "models").mkdir()
    monkeypatch.chdir(tmp_path)
    assert f"there is no file {name}" in generate(name, status=2).err
    assert f"{name}; correct the path" in finetune(name, tmp_path / "run", status=2).err
