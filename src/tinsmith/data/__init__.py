"""From a file to batches of tokens, in this order:

    readers/    a file's bytes to JSON values, or to a table's rows under their header
    records/    each of those to a text, a prompt with its answer, a conversation, or answers with a verdict
    pictures/   the pictures that records name: finding, checking and decoding them
    sources.py  `read_source`: all the files of a path as one stream of records; it needs no torch and no transformers
    chat/       a conversation to text, in the model's chat template
    tokens/     text to tokens
    rows/       tokens to rows in a cached store, and rows to batches
    dataset.py  `load_dataset`: a source's rows, split into those to train on and those held out

The stages share options.py, errors.py, counts.py (for the notes on what was skipped or cut) and json_values.py.
"""
