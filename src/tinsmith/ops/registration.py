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


def register(
    name: str,
    function: Function,
    fake: Callable[..., Any],
    save: Callable[..., None] | None = None,
    differentiate: Callable[..., Any] | None = None,
    schema: str | None = None,
) -> Function:
    """Define `torch.ops.tinsmith.<name>`. The result takes positional arguments, of which the first is a tensor.

    `save` and `differentiate` are autograd's `setup_context` and `backward`.
    """
    op = torch.library.custom_op(f"tinsmith::{name}", function, mutates_args=(), schema=schema)
    op.register_fake(fake)
    eager: Callable[..., Any] = function
    if save is not None and differentiate is not None:
        op.register_autograd(differentiate, setup_context=save)

        def forward(ctx: Any, *inputs: Any) -> Any:
            output = function(*inputs)
            save(ctx, inputs, output)
            return output

        def backward(ctx: Any, *gradients: Any) -> Any:
            # torch's once_differentiable would let a second derivative drop this op's term without a word.
            if torch.is_grad_enabled():
                raise RuntimeError(f"Tinsmith's {name} cannot be differentiated twice; leave out create_graph=True")
            return differentiate(ctx, *gradients)

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        eager = cast(Any, type(name.title().replace("_", ""), (torch.autograd.Function,), methods)).apply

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
