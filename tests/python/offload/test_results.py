"""An offloaded run is bit for bit the run in memory."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tinsmith.audit import mps_audit
from tinsmith.optim import SGD, AdamW, Lion, offload_file

from support.adam import WIDTHS, every_width, random
from support.offload import IN_PIECES, SMALL, Twins
from support.runners import CPU, REAL_GPUS, name_of


@every_width
def test_every_width_on_every_route(runner, bits, tmp_path):
    twins = Twins(tmp_path, device=runner.device, state_bits=bits, max_grad_norm=1.0)
    with runner.running("adam"):
        twins.step().step(without=[0]).step()
    twins.assert_equal()


@every_width
@pytest.mark.parametrize("fast", [CPU, *REAL_GPUS], ids=name_of)
def test_a_tensor_goes_through_the_buffer_in_pieces(fast, bits, tmp_path):
    twins = Twins(tmp_path, [IN_PIECES, (5,)], device=fast.device, state_bits=bits)
    with fast.running("adam"):
        twins.step(2)
    assert twins.offloaded.offload.bytes_per_step > 2 * twins.offloaded.offload._file.piece_bytes
    assert twins.offloaded.offload._file.report().prefetch_misses == 0
    twins.assert_equal()


@pytest.mark.parametrize("bits", [4, 16])
@pytest.mark.parametrize(
    "options",
    [{"rule": Lion}, {"rule": SGD, "momentum": 0.9, "nesterov": True}, {"rule": SGD}],
    ids=["lion", "nesterov", "sgd"],
)
def test_the_other_rules(runner, options, bits, tmp_path):
    shapes = SMALL if runner.slow else [*SMALL, IN_PIECES]
    twins = Twins(tmp_path, shapes, device=runner.device, state_bits=bits, **options)
    with runner.running("momentum"):
        twins.step(2)
    twins.assert_equal()


def test_pieces_of_a_transposed_weight_through_a_staging_buffer(runner, tmp_path, monkeypatch):
    monkeypatch.setattr(offload_file, "_SHARES_THE_BUFFER", ())
    twins = Twins(tmp_path, [(IN_PIECES[0] // 6, 1001)], device=runner.device, state_bits=32)
    for weights in (twins.weights, twins.plain_weights):
        weights[0].data = weights[0].data.T.contiguous().T
    with runner.running("adam"):
        twins.step(2)
    assert twins.offloaded.offload.bytes_per_step > twins.offloaded.offload._file.piece_bytes
    assert list(twins.offloaded.offload._file._staging) == [twins.weights[0].device]
    twins.assert_equal()


def test_it_passes_the_audit(tmp_path, monkeypatch):
    monkeypatch.setattr(offload_file, "_SHARES_THE_BUFFER", ())
    with mps_audit() as report:
        for bits in WIDTHS:
            twins = Twins(tmp_path / str(bits), state_bits=bits).step()
            twins.offloaded.load_state_dict(twins.plain.state_dict())
            twins.step()
    assert not report.findings, report


def test_groups_added_later_and_weights_thawed_later(tmp_path):
    twins = Twins(tmp_path).step()
    for optimizer, weights in ((twins.offloaded, twins.weights), (twins.plain, twins.plain_weights)):
        weights += [torch.nn.Parameter(random(5000)), torch.nn.Parameter(random(6000), requires_grad=False)]
        optimizer.add_param_group({"params": weights[-2:], "state_bits": 4})
        weights[-1].requires_grad_()
    twins.step(2).assert_equal()


def test_a_graph_from_before_the_step_is_refused(tmp_path):
    weight = torch.nn.Parameter(random(5000))
    optimizer = AdamW([weight], offload_dir=tmp_path)
    loss = weight.square().sum()
    loss.backward(retain_graph=True)
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def _change_width(optimizer, bits):
    optimizer.param_groups[0]["state_bits"] = bits


def _reload(optimizer, _):
    optimizer.load_state_dict(optimizer.state_dict())


def _clear(optimizer, _):
    optimizer.state.clear()


def _edit_in_place(optimizer, _):
    for state in optimizer.state.values():
        state.get("codes", state.get("exp_avg")).zero_()


def _replace_tensors(optimizer, _):
    for state in optimizer.state.values():
        state.update({name: value.clone() for name, value in state.items() if torch.is_tensor(value)})


@settings(max_examples=12)
@given(
    st.lists(
        st.tuples(
            st.sampled_from([_change_width, _reload, _clear, _edit_in_place, _replace_tensors]),
            st.sampled_from(WIDTHS),
            st.sets(st.integers(0, len(SMALL) - 1), max_size=2),
        ),
        min_size=2,
        max_size=5,
    )
)
def test_whatever_is_done_to_the_state_between_steps(tmp_path_factory, story):
    twins = Twins(tmp_path_factory.mktemp("state")).step()
    for action, bits, without in story:
        action(twins.offloaded, bits)
        action(twins.plain, bits)
        twins.step(without=without)
    twins.step().assert_equal()
