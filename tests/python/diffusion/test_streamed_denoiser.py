import pytest
import torch

from tinsmith.diffusion.components import Loader
from tinsmith.diffusion.pipeline import open_pipeline
from tinsmith.nn.weight_stream import stream_of
from tinsmith.planning.streaming import for_inference

from support.runs import assert_same_weights, losses


@pytest.mark.parametrize(
    ("family", "quantize", "checkpoints"),
    [("sdxl", "none", "off"), ("flux", "nf4", "on"), ("z_image", "none", "on"), ("qwen_image", "int8", "on")],
)
def test_streaming_changes_no_bit(family, quantize, checkpoints, saved, finetune, generate, tmp_path):
    options = ("--method", "lora", "--quantize", quantize, "--activation-checkpointing", checkpoints)
    options += ("--batch-size", 1, "--steps", 3)  # so that a transformer's blocks are replayed too
    images = []
    for mode in ("on", "off"):
        trained = finetune(saved(family), tmp_path / mode, *options, "--stream-weights", mode)
        sampled = generate(tmp_path / mode, "--stream-weights", mode, "--out", tmp_path / f"{mode}-images")
        assert ["stream from disk" in each.err for each in (trained, sampled)] == [mode == "on"] * 2
        images.append([path.read_bytes() for path in (tmp_path / f"{mode}-images").glob("*.png")])
    assert losses(tmp_path / "on") == losses(tmp_path / "off")
    assert_same_weights(tmp_path / "on/final", tmp_path / "off/final")
    assert images[0] == images[1] != []


def test_eval_quantizes_the_base_as_the_run_did(saved, finetune, tinsmith_command, photos, tmp_path, monkeypatch):
    monkeypatch.setenv("TINSMITH_CACHE_DIR", str(cache := tmp_path / "cache"))
    run, streamed = tmp_path / "run", ("--stream-weights", "on")
    finetune(saved("flux"), run, "--method", "lora", "--quantize", "nf4", "--dtype", "bf16", "--lr", 1e-30, *streamed)
    scoring = ("eval", "--model", run, "--data", photos, "--resolution", 8, "--device", "cpu", "--json", *streamed)
    scores = tinsmith_command(*scoring).json
    assert scores["loss"] == pytest.approx(scores["base"]["loss"], abs=1e-6)
    assert not list(cache.glob("weights/*-nf4-float32"))


@pytest.mark.parametrize("quantize", ["none", "int8"])
def test_nor_does_it_in_a_text_encoder(quantize, saved):
    pipeline, cpu, results = open_pipeline(str(saved("flux2"))), torch.device("cpu"), []
    encoder = pipeline.encoders["text_encoder"]
    for mode in ("on", "auto"):
        loader = Loader(pipeline, cpu, torch.float32, quantize, encoder_streaming=for_inference(mode, cpu))
        with loader.borrowed("text_encoder") as model:
            assert (stream_of(model) is not None) == (mode == "on")
            results.append(encoder.embed(model, encoder.tokenize("a dog")))
    torch.testing.assert_close(*results, rtol=0, atol=0)
