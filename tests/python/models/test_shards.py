"""Writing safetensors a tensor at a time."""

import json
import math
import os
import tempfile
import tracemalloc
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from tinsmith.models.files import tensor_files
from tinsmith.models.files.tensor_files import CHUNK_BYTES, DTYPE_NAMES, save_tensors, write_shards

KINDS = st.tuples(st.sampled_from(list(DTYPE_NAMES)), st.lists(st.integers(0, 7), max_size=3))


def raw(tensors):
    return {key: (each.dtype, each.shape, each.flatten().view(torch.uint8).tolist()) for key, each in tensors.items()}


@given(st.lists(KINDS, min_size=1), st.sampled_from([1, 8192]))
def test_safetensors_reads_every_dtype_aligned_whether_or_not_the_header_fits(kinds, header_share):
    tensors = {
        f"é.{index}": torch.arange(math.prod(shape)).view(shape).to(dtype) for index, (dtype, shape) in enumerate(kinds)
    }
    small = mock.patch.multiple(tensor_files, CHUNK_BYTES=24, _LEAST_SHARD_BYTES=900, _HEADER_SHARE=header_share)
    with tempfile.TemporaryDirectory() as name, small:
        write_shards(Path(name), tensors.items(), 4000)
        files = {path: load_file(path) for path in Path(name).glob("*.safetensors")}
        assert raw({key: each for found in files.values() for key, each in found.items()}) == raw(tensors)
        for path, found in files.items():
            start = 8 + int.from_bytes(path.read_bytes()[:8], "little")
            header = json.loads(path.read_bytes()[8:start])
            offsets = {key: start + header[key]["data_offsets"][0] for key in found}
            assert [key for key in found if offsets[key] % found[key].element_size()] == []
        if len(files) > 1:
            index = json.loads(Path(name, "model.safetensors.index.json").read_text())
            assert index["weight_map"] == {key: path.name for path, found in files.items() for key in found}


def test_no_tensor_is_held_once_the_next_is_asked_for(tmp_path):
    alive, held = weakref.WeakSet(), []

    def make(index):
        held.append(sum(each.nbytes() for each in alive))
        alive.add((tensor := torch.full((CHUNK_BYTES,), float(index))).untyped_storage())
        return tensor

    tracemalloc.start()  # which sees the buffers of bytes, and not torch's
    try:
        write_shards(tmp_path, ((str(index), make(index)) for index in range(4)), 0)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held == [0] * 4
    assert peak < 3 * CHUNK_BYTES
    assert [each.unique().item() for each in load_file(tmp_path / "model.safetensors").values()] == [0, 1, 2, 3]


def test_a_byte_that_changes_on_the_disk_is_found(tmp_path, monkeypatch):
    checksums = tensor_files.checksums

    def damaged(path):
        path.write_bytes(path.read_bytes()[:-1] + b"!")
        return checksums(path)

    monkeypatch.setattr(tensor_files, "checksums", damaged)
    with pytest.raises(OSError, match="last did not read back"):
        write_shards(tmp_path, [("first", torch.ones(4)), ("last", torch.ones(4))], 32)


def test_files_have_the_mode_that_the_umask_gives(tmp_path):
    usual = os.umask(0o027)
    try:
        write_shards(tmp_path, [("weight", torch.ones(4))], 16)
        save_tensors({"weight": torch.ones(4)}, tmp_path / "adapter.safetensors")
    finally:
        os.umask(usual)
    assert [path.stat().st_mode & 0o777 for path in tmp_path.iterdir()] == [0o640] * 2
