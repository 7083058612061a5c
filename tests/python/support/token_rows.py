"""Rows made straight from tokens, with no file to read them from."""

import tempfile

from tinsmith.data import library
from tinsmith.data.examples import span
from tinsmith.data.rows import Rows, Store
from tinsmith.data.tally import Origins


def rows_of(examples, max_length):
    with tempfile.TemporaryFile() as file, tempfile.TemporaryFile() as scratch:
        writer = library.Handle("writer", file.fileno(), scratch.fileno(), max_length, -1)
        for line, each in enumerate(examples, 1):
            assert writer.call("add_example", *span(each.marked), 0, line, True, False)
        writer.call("finish", b"")
        return Rows(Store(file, 0), Origins(["examples"], ["line"]), held_out=False)
