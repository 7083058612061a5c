"""The public optimizers. Each is a signature and an algorithm; `base.Optimizer` does the rest."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from tinsmith.errors import Phrase, Setting, UsageError
from tinsmith.optim import rules, state_dict
from tinsmith.optim.base import Betas, Folder, Optimizer


class Adam(Optimizer):
    """torch's Adam in one fused kernel, with narrow state and with updates that 16-bit weights do not lose.

    Args:
        params: Dense float32, bfloat16 or float16 tensors of any shape, or groups of them as in torch. A group may set
            any option below but `max_grad_norm` and `offload_dir`.
        lr: The learning rate.
        betas: The decay rates of the first and the second moment.
        eps: Added to the root of the second moment.
        weight_decay: An L2 penalty, or with `decoupled_weight_decay` AdamW's decay.
        state_bits: 4, 8, 16 or 32 for each moment. Tensors under 4,096 elements always get 32.
        seed: Of the rounding noise, which never comes from torch's generator. By default it follows from the weights.
        max_grad_norm: Clip by the global norm inside the step, leaving `.grad` as it is. A step whose norm is NaN or
            infinite is skipped.
        offload_dir: Keep the state in a file in this folder.
        compile_backend: Take the portable path, compiled by this `torch.compile` back end.
        maximize: Step along the gradient, and not against it.
        **hints: Other optimizers' options that change no result here, such as `fused=True` or `amsgrad=False`.

    Raises:
        UsageError: An option is out of range or unsupported, a weight is listed twice, or `offload_dir` is unusable.
        TypeError: A keyword is unknown.
    """

    _algorithm = rules.ADAM

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        state_bits: int = 8,
        seed: int | None = None,
        max_grad_norm: float | None = None,
        offload_dir: Folder | None = None,
        compile_backend: str | None = None,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
        **hints: Any,
    ) -> None:
        own = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        own["decoupled_weight_decay"] = decoupled_weight_decay
        super().__init__(params, own, state_bits, seed, max_grad_norm, offload_dir, compile_backend, maximize, hints)

    def torch_state_dict(self) -> dict[str, Any]:
        """Returns a state dict for `torch.optim.AdamW` or `Adam`, with float32 moments on the CPU: 8 bytes a weight."""
        return state_dict.for_torch(self.state_dict(), self._allocator)


class AdamW(Adam):
    """A drop-in for `torch.optim.AdamW`. Its arguments and errors are `Adam`'s, but its weight decay is decoupled."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        state_bits: int = 8,
        seed: int | None = None,
        max_grad_norm: float | None = None,
        offload_dir: Folder | None = None,
        compile_backend: str | None = None,
        maximize: bool = False,
        **hints: Any,
    ) -> None:
        own = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "decoupled_weight_decay": True}
        Optimizer.__init__(
            self, params, own, state_bits, seed, max_grad_norm, offload_dir, compile_backend, maximize, hints
        )


class AdamW8bit(AdamW):
    """`AdamW` with `state_bits=8`. Another width is a `UsageError`."""

    def __init__(self, params: ParamsT, *arguments: Any, **keywords: Any) -> None:
        super().__init__(params, *arguments, **_at_width(8, keywords))


class AdamW4bit(AdamW):
    """`AdamW` with `state_bits=4`. Another width is a `UsageError`."""

    def __init__(self, params: ParamsT, *arguments: Any, **keywords: Any) -> None:
        super().__init__(params, *arguments, **_at_width(4, keywords))


def _at_width(bits: int, keywords: dict[str, Any]) -> dict[str, Any]:
    if keywords.get("state_bits", bits) != bits:
        wanted = Setting("state_bits", keywords["state_bits"])
        raise UsageError(f"AdamW{bits}bit has {bits}-bit state", Phrase("for {} use AdamW", wanted))
    return keywords | {"state_bits": bits}


class Lion(Optimizer):
    """Moves each weight by `lr` against the sign of `betas[0] * m + (1 - betas[0]) * grad`.

    Args:
        betas: The share of the moment m in the direction, and m's decay rate.
        weight_decay: Decoupled, as in `AdamW`.

    The other arguments and the errors are `Adam`'s.
    """

    _algorithm = rules.LION

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: Betas = (0.9, 0.99),
        weight_decay: float = 0.0,
        *,
        state_bits: int = 8,
        seed: int | None = None,
        max_grad_norm: float | None = None,
        offload_dir: Folder | None = None,
        compile_backend: str | None = None,
        maximize: bool = False,
        **hints: Any,
    ) -> None:
        own = {"lr": lr, "betas": betas, "weight_decay": weight_decay}
        super().__init__(params, own, state_bits, seed, max_grad_norm, offload_dir, compile_backend, maximize, hints)


class SGD(Optimizer):
    """A drop-in for `torch.optim.SGD`.

    Args:
        momentum: The decay rate of the momentum buffer. At 0 only step counts are kept, for the rounding noise.
        dampening: The share of each gradient but the first that is left out of the buffer.
        weight_decay: An L2 penalty.
        nesterov: Use Nesterov's momentum, which needs `momentum` above 0 and no `dampening`.

    The other arguments and the errors are `Adam`'s.
    """

    _algorithm = rules.SGD

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        state_bits: int = 8,
        seed: int | None = None,
        max_grad_norm: float | None = None,
        offload_dir: Folder | None = None,
        compile_backend: str | None = None,
        maximize: bool = False,
        **hints: Any,
    ) -> None:
        own = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        own["nesterov"] = nesterov
        super().__init__(params, own, state_bits, seed, max_grad_norm, offload_dir, compile_backend, maximize, hints)

    def torch_state_dict(self) -> dict[str, Any]:
        """Returns a state dict for `torch.optim.SGD`, with float32 buffers on the CPU: 4 bytes a weight."""
        return state_dict.for_torch(self.state_dict(), self._allocator)


class Adafactor(Optimizer):
    """Adam's second moment as one mean for each row and each column, which takes next to no memory.

    `lr` is the step's size, as in `AdamW`, and is not scaled by the weights or by the step's number.

    Args:
        momentum: The decay rate of an average of the normalised gradients, in `state_bits` bits. At 0 none is kept.
        beta2: The most that the means keep of themselves at a step.
        beta2_decay: Until then they keep `1 - step ** beta2_decay`. At -1 every step so far counts alike, as in Adam.
        eps: Added to each squared gradient.
        clip_threshold: The greatest root mean square of a tensor's normalised gradient. It bounds every step, so
            `max_grad_norm` is not needed.
        weight_decay: Decoupled, as in `AdamW`.

    The other arguments and the errors are `Adam`'s.
    """

    _algorithm = rules.ADAFACTOR

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        *,
        momentum: float = 0.0,
        beta2: float = 0.999,
        beta2_decay: float = -1.0,
        eps: float = 1e-30,
        clip_threshold: float = 1.0,
        weight_decay: float = 0.0,
        state_bits: int = 8,
        seed: int | None = None,
        max_grad_norm: float | None = None,
        offload_dir: Folder | None = None,
        compile_backend: str | None = None,
        maximize: bool = False,
        **hints: Any,
    ) -> None:
        own = {"lr": lr, "momentum": momentum, "beta2": beta2, "beta2_decay": beta2_decay, "eps": eps}
        own |= {"clip_threshold": clip_threshold, "weight_decay": weight_decay}
        super().__init__(params, own, state_bits, seed, max_grad_norm, offload_dir, compile_backend, maximize, hints)
