import os

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from tinsmith.errors import UsageError
from tinsmith.models.files.stored_weights import StoredWeights


@given(st.lists(st.integers(0, 5), max_size=3), st.integers(-7, 7), st.integers(-7, 7))
def test_rows_are_those_of_the_whole_tensor(tmp_path, shape, start, stop):
    tensors = {str(dtype): (9 * torch.randn(shape)).to(dtype) for dtype in (torch.bfloat16, torch.int8, torch.float64)}
    save_file(tensors, tmp_path / "file")
    stored = StoredWeights([tmp_path / "file"])
    (tmp_path / "file").unlink()
    for key, expected in tensors.items():
        torch.testing.assert_close(stored.read(key), expected, rtol=0, atol=0)
        if shape:
            torch.testing.assert_close(stored.read_rows(key, start, stop), expected[start:stop], rtol=0, atol=0)


def test_a_file_that_shrinks_while_it_is_open_is_refused(tmp_path):
    save_file({"weight": torch.ones(64, 64)}, tmp_path / "file")
    stored = StoredWeights([tmp_path / "file"])
    os.truncate(tmp_path / "file", 1000)
    with pytest.raises(UsageError, match="written to since"):
        stored.read("weight")
