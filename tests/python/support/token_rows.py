"""Rows made straight from tokens, with no file to read them from."""

import tempfile

from tinsmith.data import library
from tinsmith.data.rows import Rows, Store
from tinsmith.data.tally import Origins


def rows_of(examples, max_length):
    with tempfile.TemporaryFile() as file, tempfile.TemporaryFile() as scratch:
        writer = library.Handle("writer", file.fileno(), scratch.fileno(), max_length, -1)
        for line, each in enumerate(examples, 1):
            tokens, trained = each.tokens.tobytes(), each.trained.tobytes()
            assert writer.call("add_example", tokens, trained, len(trained), 0, line, True)
        writer.call("finish", b"")
        return Rows(Store(file, 0), Origins(["examples"], ["line"]), held_out=False)
