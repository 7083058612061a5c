"""Private: makes a function a `torch.library` op, without paying for that in every eager call.

The way through a Python custom op costs more time on the host than these kernels take on a GPU. So the op serves
those who need it, which are the compiler and tensor subclasses, and plain tensors go straight to the same functions.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.autograd import forward_ad

from tinsmith.errors import UsageError

Function = TypeVar("Function", bound=Callable[..., Any])

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def direct_apply(node: Any) -> Callable[..., Any]:
    """An autograd function's `apply`, without the Python that some versions of torch put first for `torch.func`."""
    apply: Callable[..., Any] = super(torch.autograd.Function, node).apply
    return apply


def register(
    name: str,
    function: Function,
    fake: Callable[..., Any],
    backward: Callable[..., Any] | None = None,
    save: slice | Callable[..., None] | None = None,
    schema: str | None = None,
) -> Function:
    """Define `torch.ops.tinsmith.<name>`. The result takes positional arguments, of which the first is a tensor.

    Args:
        function: Annotated, unless there is a `schema`. It writes to none of its arguments.
        fake: Takes the same arguments, and returns empty tensors like the results.
        backward: Autograd's. It returns the gradients of the first inputs, and the others get None.
        save: Which inputs become `ctx.saved_tensors`; those after them become `ctx.options`. Or a `setup_context`.
            By default all up to the last tensor are saved, since autograd watches only those for changes.
    """
    op = torch.library.custom_op(f"tinsmith::{name}", function, mutates_args=(), schema=schema)
    op.register_fake(fake)
    eager: Callable[..., Any] = function
    if backward is not None:
        is_tensor = ["Tensor" in str(each.type) for each in op._opoverload._schema.arguments]
        no_grads, saved = (None,) * len(is_tensor), save or slice(0, len(is_tensor) - is_tensor[::-1].index(True))

        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            if isinstance(saved, slice):
                ctx.save_for_backward(*inputs[saved])
                ctx.options = inputs[saved.stop :]
            else:
                saved(ctx, inputs, output)

        def all_grads(ctx: Any, *grad_outputs: Any) -> tuple[Any, ...]:
            grads = backward(ctx, *grad_outputs)
            grads = grads if isinstance(grads, (tuple, list)) else (grads,)
            return (*grads, *no_grads[len(grads) :])

        def eager_forward(ctx: Any, *inputs: Any) -> Any:
            output = function(*inputs)
            setup_context(ctx, inputs, output)
            return output

        def eager_backward(ctx: Any, *grad_outputs: Any) -> Any:
            # torch's once_differentiable would let a second derivative drop this op's term without a word.
            if torch.is_grad_enabled():
                raise RuntimeError(f"Tinsmith's {name} cannot be differentiated twice; leave out create_graph=True")
            return all_grads(ctx, *grad_outputs)

        op.register_autograd(all_grads, setup_context=setup_context)
        methods = {"forward": staticmethod(eager_forward), "backward": staticmethod(eager_backward)}
        eager = direct_apply(type(name.title().replace("_", ""), (torch.autograd.Function,), methods))

    def call(*inputs: Any) -> Any:
        if torch.compiler.is_compiling() or type(inputs[0]) not in _PLAIN or inputs[0].is_meta:
            return op(*inputs)
        if torch._C._are_functorch_transforms_active():
            raise UsageError(
                f"Tinsmith's {name} has no rule for torch.func's transforms; use torch's own op under them"
            )
        is_recorded = torch.is_grad_enabled() or forward_ad._current_level >= 0
        return eager(*inputs) if is_recorded else function(*inputs)

    return cast(Function, call)
