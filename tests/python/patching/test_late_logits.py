"""Code that reads the logits of a training call."""

import pickle

import pytest
import torch
from accelerate.utils import convert_to_fp32
from torch.testing import assert_close

from tinsmith.errors import UsageError
from tinsmith.optim import AdamW

from support.families import assert_same, eager_model, padded_batch, patched_copy, tokens_of

BATCH = {"input_ids": tokens_of(), "labels": tokens_of()}
READERS = {
    "attribute": lambda output: output.logits,
    "key": lambda output: output["logits"],
    "get": lambda output: output.get("logits"),
    "index": lambda output: output[1],
    "slice": lambda output: output[:2][1],
    "tuple": lambda output: output.to_tuple()[1],
    "after accelerate": lambda output: convert_to_fp32(output).logits,
}


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_a_loss_of_ones_own_gets_the_eager_gradients(read):
    def gradients(model):
        output = model(**BATCH)
        with torch.no_grad():
            read(output)  # as a metric does
        loss = output.loss + read(output).logsumexp(-1).square().mean()
        loss.backward()
        return {"loss": loss} | {name: each.grad for name, each in model.named_parameters()}

    eager = eager_model("gemma2")
    assert_same(gradients(patched_copy(eager)), gradients(eager))


def test_nothing_but_a_reader_computes_them_and_only_once():
    model, calls = patched_copy(eager_model()), []
    output = convert_to_fp32(model(**padded_batch()))
    model.lm_head.register_forward_hook(lambda *_: calls.append(1))
    assert output[0] is output["loss"]
    assert "keep_logits" in repr(output)
    assert not calls
    assert output.logits is output[1]
    assert calls == [1]


def test_they_follow_the_autocast_of_the_call_and_survive_pickle():
    model = patched_copy(eager_model())
    with torch.autocast("cpu", torch.bfloat16):
        late, kept = (each(**BATCH, use_cache=False) for each in (model, patched_copy(model, keep_logits=True)))
    assert_close(pickle.loads(pickle.dumps(late)).logits, kept.logits.float(), rtol=0, atol=0)


def test_where_they_cannot_be_had_the_error_names_keep_logits():
    model = patched_copy(eager_model())
    output = model(**BATCH)
    with pytest.raises(AttributeError, match="keep_logits"):
        list(output.values())[1].argmax(-1)
    output.loss.backward()
    AdamW(model.parameters()).step()
    with pytest.raises(UsageError, match=r"head has changed.*keep_logits"):
        output.logits.argmax(-1)
