"""Code that reads the logits of a training call."""

import pickle

import pytest
import torch
from accelerate.utils import convert_to_fp32
from torch import distributed
from torch.distributed.fsdp import fully_shard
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


@pytest.fixture
def _one_process_group(tmp_path):
    distributed.init_process_group(
        "gloo", store=distributed.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1
    )
    yield
    distributed.destroy_process_group()


@pytest.mark.usefixtures("_one_process_group")
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp", "compile"])
def test_a_wrapper_that_inspects_the_output_does_not_read_them(wrapper):
    eager = eager_model(num_hidden_layers=1)
    model, expected = patched_copy(eager), eager(**BATCH)
    if wrapper == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    elif wrapper == "fsdp":
        fully_shard(model, mesh=distributed.init_device_mesh("cpu", (1,)))
    else:
        model = torch.compile(model, backend="eager")
    output = model(**BATCH)
    output.loss.backward()
    assert_close(output.loss, expected.loss)
    assert not torch.is_tensor(list(output.values())[1])
    if wrapper == "ddp":
        assert_close(output.logits, expected.logits)
        return
    for use in (lambda logits: logits[..., :-1, :], lambda logits: logits.float(), torch.argmax):
        with pytest.raises((UsageError, AttributeError), match="keep_logits"):
            use(output[1])
