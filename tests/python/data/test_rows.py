import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tinsmith.data.rows.lengths import padded_size
from tinsmith.data.rows.store import IGNORED
from tinsmith.data.tokens.encoder import Example

from support.token_rows import rows_of

LIMIT = 100


def examples_of(lengths):
    """All tokens differ, and none is 0."""
    tokens = np.split(np.arange(1, sum(lengths) + len(lengths) + 1, dtype=np.int32), np.cumsum(np.add(lengths, 1))[:-1])
    return [Example(np.where((each % 3 > 0) | (len(each) == 2), each, ~each)) for each in tokens]


def samples_in(batch):
    positions = np.indices(batch.inputs.shape)[1] if batch.positions is None else batch.positions
    places = np.stack([batch.inputs, batch.targets, positions], -1).reshape(-1, 3)
    assert (places[places[:, 0] == 0, 1] == IGNORED).all()
    samples = np.split(places, np.flatnonzero(places[:, 2] == 0)[1:])
    return sorted(sample[sample[:, 0] > 0].tolist() for sample in samples)


@given(lengths=st.lists(st.integers(1, LIMIT), min_size=1, max_size=12))
def test_packing_keeps_every_sample_and_never_takes_more_room(lengths):
    examples = examples_of([7, *lengths])
    rows, chosen = rows_of(examples, LIMIT), range(len(lengths), 0, -1)
    packed, padded = rows.batch(chosen, packed=True), rows.batch(chosen)
    expected = [
        [
            [token, token + 1 if each.trained[place + 1] else IGNORED, place]
            for place, token in enumerate(each.tokens[:-1])
        ]
        for each in examples[1:]
    ]
    assert samples_in(packed) == samples_in(padded) == expected
    assert packed.inputs.size <= padded.inputs.size
    assert packed.token_count == padded.token_count == sum(lengths)
    targets = packed.targets.ravel()
    assert packed.target_count == np.count_nonzero(targets != IGNORED)
    places = np.argsort(targets == IGNORED, kind="stable")[: padded_size(packed.target_count)]
    assert (packed.places.tolist(), packed.labels.tolist()) == (places.tolist(), targets[places].tolist())


def test_hundreds_of_lengths_give_few_shapes():
    random = np.random.default_rng(0)
    rows = rows_of(examples_of(list(range(1, 513))), 512)
    batches = [rows.batch(random.choice(512, 4, replace=False).tolist(), packed=True) for _ in range(500)]
    assert {batch.inputs.shape[1] for batch in batches} <= {*range(16, 129, 16), 160, 192, 224, 256, 320, 384, 448, 512}
    assert len({batch.inputs.shape for batch in batches}) <= 24


def test_fine_sizes_pad_less():
    rows = rows_of(examples_of([50, 55, 60, 61]), 512)
    coarse, fine = (rows.batch(range(4), packed=True, fine=each) for each in (False, True))
    assert (coarse.inputs.shape, fine.inputs.shape) == ((4, 64), (1, 232))
    assert samples_in(fine) == samples_in(coarse)
    assert 0 <= len(fine.places) - fine.target_count < 8


@pytest.mark.parametrize("index", [2, -1])
def test_an_index_is_checked(index):
    with pytest.raises((IndexError, RuntimeError), match="names no row"):
        rows_of(examples_of([3, 4]), LIMIT).batch([0, index])
