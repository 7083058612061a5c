import pytest

from support.runs import assert_same_weights, losses


@pytest.mark.parametrize(("family", "quantize", "checkpoints"), [("sdxl", "none", "off"), ("flux", "nf4", "on")])
def test_streaming_changes_no_bit(family, quantize, checkpoints, saved, finetune, generate, tmp_path):
    options = ("--method", "lora", "--quantize", quantize, "--activation-checkpointing", checkpoints)
    images = []
    for mode in ("on", "off"):
        trained = finetune(saved(family), tmp_path / mode, *options, "--stream-weights", mode)
        sampled = generate(tmp_path / mode, "--stream-weights", mode, "--out", tmp_path / f"{mode}-images")
        assert ["stream from disk" in each.err for each in (trained, sampled)] == [mode == "on"] * 2
        images.append([path.read_bytes() for path in (tmp_path / f"{mode}-images").glob("*.png")])
    assert losses(tmp_path / "on") == losses(tmp_path / "off")
    assert_same_weights(tmp_path / "on/final", tmp_path / "off/final")
    assert images[0] == images[1] != []
