"""Rows made straight from tokens, with no file to read them from."""

import tempfile

import numpy as np

from tinsmith.data.counts import Origins
from tinsmith.data.rows.lengths import row_lengths
from tinsmith.data.rows.store import Store, Writer
from tinsmith.data.tokens.encoder import Example


def example_of(encoder, record):
    """Of a record that gives one row."""
    tokens, counts = encoder.spans(encoder.render(record).rows)
    return Example(np.where(np.repeat(np.arange(len(counts)) % 2, counts), tokens, ~tokens))


def rows_of(examples, max_length):
    with tempfile.TemporaryFile() as file, tempfile.TemporaryFile() as scratch:
        writer = Writer(file, scratch, row_lengths(max_length, None, ""), None)
        for line, each in enumerate(examples, 1):
            spans = np.diff([0, *np.flatnonzero(np.diff(each.trained, prepend=False)), len(each)]).tolist()
            table = [(len(spans), True, 0, line)]
            ((_, _, kept),) = writer.add_examples(each.tokens.astype(np.int32), spans, table, trains_all=False)
            assert kept
        writer.finish("")
        return Store(file).split(0, 0, Origins(["examples"], ["line"])).train
