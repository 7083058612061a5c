"""A layer's forward and backward passes as two tapes, and as one node of autograd.

Whatever the second tape reads of the first one's tensors is saved. Under a checkpoint that is only the layer's
arguments, since the recomputation is on the second tape like any other call.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tinsmith.ops.registration import direct_apply
from tinsmith.replay import generators, graphs
from tinsmith.replay.arguments import described, mapped
from tinsmith.replay.calls import Call, NotReplayableError
from tinsmith.replay.conditions import check_replay
from tinsmith.replay.recorder import Recorder
from tinsmith.replay.snapshots import Snapshot
from tinsmith.replay.tape import Tape


class Invocation(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    snapshot: Snapshot
    tensors: list[Tensor]  # those of the arguments, and then the snapshot's

    @contextlib.contextmanager
    def rehearsed(self, first: Tensor) -> Iterator["Invocation"]:
        """The same, with another first tensor, that leaves no trace in autograd or in the generators."""
        stand_ins = {each: _detached(each) for each in self.tensors if each.requires_grad}
        stand_ins[self.tensors[0]] = first.detach().requires_grad_(self.tensors[0].requires_grad)

        def stand_in(tensor: Tensor) -> Tensor:
            return stand_ins.get(tensor, tensor)

        with contextlib.ExitStack() as stack:
            stack.enter_context(generators.undrawn(generators.CPU, first.device))
            for holder, name in self.snapshot.weights:
                stack.callback(holder.__setitem__, name, holder[name])
                holder[name] = stand_in(holder[name])
            stack.callback(torch.clear_autocast_cache)
            args, kwargs = mapped((self.args, self.kwargs), Tensor, stand_in)
            yield self._replace(args=args, kwargs=kwargs, tensors=list(map(stand_in, self.tensors)))

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)


@dataclass(frozen=True)
class _Slot:
    place: int  # among the inputs, and then the forward tape's outputs


class Passes:
    def __init__(self, invocation: Invocation, *, as_graph: bool) -> None:
        """Records on other values than the real ones, so that `check` sees what a tape has frozen."""
        with invocation.rehearsed(_other_values(invocation.tensors[0])) as rehearsal:
            self._record(rehearsal, as_graph)

    def _record(self, rehearsal: Invocation, as_graph: bool) -> None:
        recorder, inputs = Recorder(), rehearsal.tensors
        given = list(map(recorder.given, inputs))
        with recorder.recording():
            result = rehearsal.run()
        places = {tensor: place for place, tensor in enumerate(inputs)}
        outputs = _new_tensors(result, places)
        places |= {tensor: len(inputs) + place for place, tensor in enumerate(outputs)}
        self._result = mapped(result, Tensor, lambda tensor: _Slot(places[tensor]))
        views, forward_calls = list(map(recorder.view, outputs)), len(recorder.calls)
        if any(each.buffer in given for each in views):
            raise NotReplayableError("it returns a view of an argument")
        fixed = given[len(given) - len(rehearsal.snapshot.weights) :]
        self.backward, self._outputs, self._trained = None, len(outputs), list[int]()
        if (output := _differentiable(outputs)) is not None:
            self._output, grad_output = places[output] - len(inputs), _other_values(output.contiguous())
            buffers = [*given, recorder.given(grad_output)]
            with recorder.recording():
                self._trained, terms = _gradient_terms(output, grad_output, inputs)
                # Autograd adds to a gradient in place, so none may share memory with anything.
                taken = {*buffers, *(each.buffer for call in recorder.calls[:forward_calls] for each in call.views())}
                for index, term in enumerate(terms):
                    terms[index] = term.clone() if recorder.view(term).buffer in taken else term
                    taken.add(recorder.view(terms[index]).buffer)
            calls = recorder.calls[forward_calls:]
            as_graph = as_graph and _saved_bytes(recorder.calls[:forward_calls], calls) <= graphs.MOST_SAVED_BYTES
            self.backward = Tape(calls, list(map(recorder.view, terms)), fixed, as_graph=as_graph)
            kept = [each for each in self.backward.inputs if each not in buffers]
            order = [*given, *(None for _ in views), *kept]
            self._gradient_at = self.backward.inputs.index(buffers[-1])
            self._saved = [order.index(each) for each in self.backward.inputs if each is not buffers[-1]]
            views += [each.whole() for each in kept]
        self.forward = Tape(recorder.calls[:forward_calls], views, fixed, as_graph=as_graph)
        self._read = list(map(given.index, self.forward.inputs))

    def check(self, invocation: Invocation) -> None:
        """Holds a replay against the eager pass."""

        def outcome(function: Callable[[Invocation], Any]) -> list[Tensor]:
            with invocation.rehearsed(invocation.tensors[0]) as rehearsal:
                results = _new_tensors(function(rehearsal), dict.fromkeys(rehearsal.tensors, 0))
                if (output := _differentiable(results)) is not None:
                    results += _gradients(output, _other_values(output.contiguous()), rehearsal.tensors)
                devices = (generators.CPU, invocation.tensors[0].device)
                return [*(each.detach() for each in results), *map(generators.state_of, devices)]

        check_replay(outcome(lambda rehearsal: self(rehearsal.tensors)), outcome(Invocation.run))

    def __call__(self, inputs: list[Tensor]) -> Any:
        if self.backward is None:
            outputs = self.forward([inputs[place] for place in self._read])
        else:
            outputs = _apply_node(self, inputs, *[inputs[place] for place in self._trained])
        both = [*inputs, *outputs]
        return mapped(self._result, _Slot, lambda slot: both[slot.place])


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: Passes, inputs: list[Tensor], *_trained: Tensor) -> tuple[Tensor, ...]:
        results = passes.forward([inputs[place] for place in passes._read])
        both, outputs = inputs + results, results[: passes._outputs]
        ctx.passes = passes
        ctx.save_for_backward(*[both[place] for place in passes._saved])
        ctx.mark_non_differentiable(*outputs[: passes._output], *outputs[passes._output + 1 :])
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("a replayed layer cannot be differentiated twice; leave out create_graph=True")
        passes, inputs = ctx.passes, list(ctx.saved_tensors)
        grad = grad_outputs[passes._output]
        if grad.storage_offset() or not grad.is_contiguous():
            grad = grad.clone(memory_format=torch.contiguous_format)
        inputs.insert(passes._gradient_at, grad)
        return None, None, *passes.backward(inputs)


_apply_node = direct_apply(_Node)


def _saved_bytes(forward: Sequence[Call], backward: Sequence[Call]) -> int:
    saved = {each.buffer for call in backward for each in call.views()}
    saved &= {buffer for call in forward for buffer in call.results}
    return sum(math.prod(each.sizes) * each.dtype.itemsize for each in saved)


def _new_tensors(result: Any, inputs: dict[Tensor, int]) -> list[Tensor]:
    found: dict[Tensor, int] = {}
    described(result, found)
    return [each for each in found if each not in inputs]


def _differentiable(outputs: Sequence[Tensor]) -> Tensor | None:
    """With two, autograd would skip the weights that only an unused one depends on, and a tape would not."""
    found = [each for each in outputs if each.requires_grad]
    if len(found) > 1:
        raise NotReplayableError("several of its results take gradients")
    return found[0] if found else None


def _gradients(output: Tensor, grad_output: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
    trained = list(dict.fromkeys(each for each in inputs if each.requires_grad))
    with torch.autocast(output.device.type, enabled=False):
        grads = torch.autograd.grad(output, trained, grad_output, allow_unused=True)
    return [each for each in grads if each is not None]


def _gradient_terms(output: Tensor, grad_output: Tensor, inputs: Sequence[Tensor]) -> tuple[list[int], list[Tensor]]:
    """What each use of an input adds to its gradient, in autograd's order, and the places of those inputs.

    Added up here, they would be rounded otherwise than eagerly wherever the rest of the model uses an input too.
    """
    places = {each: place for place, each in enumerate(inputs)}
    owners: list[int] = []
    terms: list[Tensor] = []

    def take(leaves: list[int | None], grads: Sequence[Tensor | None], _: object) -> tuple[Tensor | None, ...]:
        for place, grad in zip(leaves, grads, strict=True):
            if place is not None and grad is not None:
                owners.append(place)
                terms.append(grad)
        return tuple(grad if place is None else None for place, grad in zip(leaves, grads, strict=True))

    waiting: list[Any] = [output.grad_fn]
    seen = set(waiting)
    while waiting:
        node = waiting.pop()
        children = [child for child, _ in node.next_functions]
        leaves = [places.get(getattr(child, "variable", None)) for child in children]  # type: ignore[arg-type]
        if any(place is not None for place in leaves):
            node.register_hook(functools.partial(take, leaves))
        waiting += (unseen := set(children) - seen - {None})
        seen |= unseen
    _gradients(output, grad_output, inputs)
    return owners, terms


def _other_values(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor).copy_(tensor.detach().flip(-1))


def _detached(tensor: Tensor) -> Tensor:
    return nn.Parameter(tensor.detach()) if isinstance(tensor, nn.Parameter) else tensor.detach().requires_grad_()
