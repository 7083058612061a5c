import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tinsmith.generation.text import TextStream

from support.tiny_model import tiny_tokenizer

LETTERS = "ab \n\0é🙂"


def sentencepiece_like():
    """Marks spaces, drops a text's first, joins letters, and spells other characters in bytes."""
    words = ["▁", "a", "b", "▁a", "ab", "▁ab", *(f"<0x{byte:02X}>" for byte in range(256))]
    merges = [("▁", "a"), ("a", "b"), ("▁a", "b")]
    backend = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, merges, byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    backend.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=backend)


BYTES, PIECES = tiny_tokenizer(), sentencepiece_like()


def pieces_of(tokenizer, text, stops=(), lead_in="b🙂"):
    stream = TextStream(tokenizer, stops, tokenizer.encode(lead_in))
    pieces = [stream.add(token) for token in tokenizer.encode(text, add_special_tokens=False) if not stream.stopped]
    return [*pieces, stream.finish()], stream.stopped


@pytest.mark.parametrize("tokenizer", [BYTES, PIECES], ids=["bytes", "pieces"])
@settings(max_examples=150)
@given(text=st.text(LETTERS, min_size=5), stops=st.lists(st.text(LETTERS, min_size=1, max_size=3), max_size=3))
def test_the_pieces_add_up_to_the_text_before_the_first_stop(tokenizer, text, stops):
    found = [(text.index(stop) + len(stop), text.index(stop)) for stop in stops if stop in text]
    pieces, stopped = pieces_of(tokenizer, text, stops)
    assert ("".join(pieces), stopped) == (text[: min(found)[1]] if found else text, bool(found))


def test_text_is_held_back_no_longer_than_it_must_be():
    assert pieces_of(BYTES, "aé<e<", ["<end>"]) == (["a", "", "é", "", "", "<e", "<"], False)


def test_a_first_word_keeps_its_space_only_where_the_text_runs_on():
    assert "".join(pieces_of(PIECES, " ab a")[0]) == " ab a"
    assert "".join(pieces_of(PIECES, " ab a", lead_in="")[0]) == "ab a"


@given(st.lists(st.integers(0, len(BYTES) - 1), max_size=30))
def test_any_tokens_read_as_the_tokenizer_reads_them_all_at_once(tokens):
    stream = TextStream(BYTES)
    assert "".join(map(stream.add, tokens)) + stream.finish() == BYTES.decode(tokens, skip_special_tokens=True)
