"""A model that has no base is saved as transformers saves it."""

import pytest
import torch
from safetensors.torch import load_file

from tinsmith.models.saving import save_model

from support.published import read_json
from support.tiny_model import tiny_model, tiny_tokenizer


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neox", "mixtral"])
def test_it_has_the_keys_values_and_configuration_of_save_pretrained(family, tied, tmp_path):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    model = tiny_model(family, tie_word_embeddings=tied).bfloat16()
    save_model(model, tiny_tokenizer(), [], ours)
    model.save_pretrained(theirs)
    torch.testing.assert_close(*(load_file(each / "model.safetensors") for each in (ours, theirs)), rtol=0, atol=0)
    assert read_json(ours / "config.json").items() >= read_json(theirs / "config.json").items()
    assert read_json(ours / "generation_config.json") == read_json(theirs / "generation_config.json")
