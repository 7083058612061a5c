"""Each reader against the library that wrote the files, to the bit."""

import functools
import re
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

import tinsmith
from tinsmith.models.files import stored_tensor
from tinsmith.models.files.formats.published import Published
from tinsmith.models.files.formats.reading import plain_tensors
from tinsmith.models.files.hub import Repository
from tinsmith.models.files.stored_weights import StoredWeights
from tinsmith.models.opening import open_model
from tinsmith.ops.quantization import QuantizedLayout

from support import quantized_bases as bases
from support.consumers import needs_mlx
from support.published import change_json
from support.tiny_model import tiny_model

WRITERS = {
    "nf4": bases.bitsandbytes_4bit,
    "nf4-skips": functools.partial(bases.bitsandbytes_4bit, nested=False, skip=["model.layers.1.mlp"]),
    "fp4": functools.partial(bases.bitsandbytes_4bit, kind="fp4", block=128, storage=torch.bfloat16),
    "nf4-towers": functools.partial(bases.bitsandbytes_4bit, family="gemma3"),
    "llm-int8": bases.llm_int8,
    "mxfp4": bases.mxfp4,
    "fp8-blocks": functools.partial(bases.fp8, family="qwen3_moe"),
    "fp8-tensors": functools.partial(bases.fp8, family="mistral3", block=None),
    "fp8-rows": bases.compressed_fp8,
}
PLAIN = tiny_model().config


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(stored_tensor, "_CHUNK_ELEMENTS", 1000)


def assert_reads(stored, expected):
    assert stored.shapes == {key: each.shape for key, each in expected.items()}
    assert stored.dtypes == {key: each.dtype for key, each in expected.items()}
    for key, tensor in expected.items():
        assert torch.equal(stored.read(key), tensor), key
        assert torch.equal(stored.read_rows(key, 1, 19), tensor[1:19]), key


def opened(path, tensors, published):
    save_file({key: each.contiguous() for key, each in tensors.items()}, path)
    return StoredWeights([path], lambda found, _: plain_tensors(found, published, PLAIN, saved_by_mlx=False))


@pytest.mark.parametrize("name", WRITERS)
def test_every_tensor_is_what_its_library_makes_of_it(name):
    expected = WRITERS[name]("base")
    assert_reads(open_model("base").stored_weights(), expected)


@needs_mlx
@pytest.mark.parametrize(
    "options",
    [
        *({"q_bits": bits, "q_group_size": group} for bits, group in ((2, 32), (3, 64), (4, 128), (5, 32), (6, 64))),
        {"q_bits": 8, "dtype": torch.float16},
        *({"q_mode": mode} for mode in ("mxfp4", "nvfp4", "mxfp8")),
        {"q_mode": "mxfp4", "quant_predicate": lambda path, _: "mlp" in path or {"bits": 8, "group_size": 64}},
        {"quant_predicate": lambda path, _: "q_proj" not in path and ("mlp" in path or {"bits": 8, "group_size": 32})},
    ],
    ids=lambda options: "-".join(str(each) for each in options.values() if not callable(each)),
)
def test_mlx_in_every_mode(options):
    expected = bases.mlx("base", **options)
    assert_reads(open_model("base").stored_weights(), expected)


@needs_mlx
def test_an_old_mlx_checkpoint_has_one_key_for_its_settings_and_no_index(tmp_path):
    expected = bases.mlx("base")
    change_json("base/config.json", quantization={"bits": 4, "group_size": 64}, quantization_config=None)
    save_file(load_file("base/model.safetensors"), "base/weights.00.safetensors")
    for path in (tmp_path / "base").glob("model.*"):
        path.unlink()
    assert_reads(open_model("base").stored_weights(), expected)


@needs_mlx
def test_an_index_that_was_copied_from_the_original_is_passed_over(tmp_path, monkeypatch):
    expected = bases.mlx("base")
    (tmp_path / "base/model.safetensors").rename("base/model-00001-of-00001.safetensors")
    change_json("base/model.safetensors.index.json", weight_map={"lm_head.weight": "model-00002-of-00002.safetensors"})
    files = open_model("base")
    assert_reads(files.stored_weights(), expected)

    first, names = Repository.fetch_first, [path.name for path in (tmp_path / "base").iterdir()]
    monkeypatch.setattr(Repository, "fetch_first", lambda _, *wanted: first(Repository("base"), *wanted))
    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda name, **options: names)
    assert_reads(replace(files, repository=Repository("owner/name")).stored_weights(), expected)


@needs_mlx
def test_nvfp4_experts_with_a_global_scale(tmp_path):
    import mlx.core as mx
    from mlx_lm.models.switch_layers import SwitchLinear

    layer = SwitchLinear(64, 8, 3, bias=False).to_quantized(16, 4, "nvfp4", global_scale=True)
    mx.save_safetensors(str(path := tmp_path / "file.safetensors"), {f"x.{key}": each for key, each in layer.items()})
    parts = zip(layer.weight, layer.scales, layer.global_scale, strict=True)
    expected = [mx.dequantize(*two, mode="nvfp4", global_scale=peak, dtype=mx.float32) for *two, peak in parts]
    found = opened(tmp_path / "copy", load_file(path), Published("MLX", 4)).read("x.weight")
    torch.testing.assert_close(found, bases.in_torch(mx.stack(expected)), rtol=3e-7, atol=0)  # three fp32 roundings


@given(st.integers(1, 300), st.integers(2, 90), st.booleans(), st.sampled_from(["nf4", "fp4"]), st.data())
def test_bitsandbytes_blocks_need_not_follow_the_rows(tmp_path, height, width, nested, kind, data):
    weight = torch.randn(height, width, generator=torch.Generator().manual_seed(0)).half()
    parts, expected = bases.four_bits("x.weight", weight, kind, nested)
    start, stop = sorted(data.draw(st.tuples(*2 * [st.integers(0, height)])))
    stored = opened(tmp_path / "file", parts, Published("bitsandbytes", 4))
    assert torch.equal(stored.read_rows("x.weight", start, stop), expected[start:stop])


@given(st.lists(st.integers(1, 40), min_size=2, max_size=3), st.integers(1, 16), st.integers(1, 16))
def test_the_last_fp8_blocks_may_be_short(tmp_path, shape, tall, wide):
    """As in DeepSeek-V3's kv_a_proj_with_mqa, which transformers' own dequantizer does not take."""
    generator = torch.Generator().manual_seed(0)
    codes = (50 * torch.randn(shape, generator=generator)).to(torch.float8_e4m3fn)
    scales = torch.rand(*shape[:-2], -(-shape[-2] // tall), -(-shape[-1] // wide), generator=generator)
    expected = codes.float() * scales[..., torch.arange(shape[-2])[:, None] // tall, torch.arange(shape[-1]) // wide]
    parts = {"x.weight": codes, "x.weight_scale_inv": scales}
    stored = opened(tmp_path / "file", parts, Published("FP8", 8, {"weight_block_size": [tall, wide]}))
    assert_reads(stored, {"x.weight": expected})


def test_unsloths_gpt_oss_has_a_linear_layer_for_each_expert():
    def convert(key, tensor):
        if ".router." in key:
            return {key.replace(".router.", ".router.linear."): tensor}, tensor
        if key.endswith("_bias"):
            return {f"{key.removesuffix('_bias')}s.{n}.bias": each for n, each in enumerate(tensor)}, tensor
        pairs = [bases.four_bits(f"{key}s.{n}.weight", each.t().contiguous()) for n, each in enumerate(tensor)]
        return {k: v for parts, _ in pairs for k, v in parts.items()}, torch.stack([each.t() for _, each in pairs])

    settings = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    expected = bases.requantize("base", "gpt_oss", settings, convert, re.compile(r"\.(router|experts)\.").search)
    assert_reads(open_model("base").stored_weights(), expected)


def test_nf4_keeps_the_published_codes():
    bases.bitsandbytes_4bit("base")
    published, model = load_file("base/model.safetensors"), tinsmith.from_pretrained("base", device="cpu")
    keys = [key.removesuffix(".absmax") for key in published if key.endswith(".absmax")]
    assert len(keys) == 14
    for key in keys:
        ours = model.state_dict()[key]
        codes = QuantizedLayout.of(ours).parts(ours)[0].flatten()
        assert torch.equal(codes >> 4 | codes << 4, published[key].flatten()), key  # theirs has the first code high


@pytest.mark.parametrize("name", ["nf4", "llm-int8", "fp8-rows", "mxfp4"])
def test_nothing_but_the_result_is_as_large_as_a_tensor(name):
    sizes = []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **options or {})
            if isinstance(result, torch.Tensor) and not function.is_view:
                sizes.append(result.numel())
            return result

    expected = WRITERS[name]("base")
    stored, key = (
        open_model("base").stored_weights(),
        min(key for key in expected if "up_proj" in key and "bias" not in key),
    )
    with Watching():
        stored.read(key)
    assert sorted(sizes)[-2] <= expected[key].numel() / 4
