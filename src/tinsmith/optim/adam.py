"""Adam and AdamW."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from tinsmith.errors import UsageError
from tinsmith.optim import algorithms, checkpoint, options
from tinsmith.optim.base import Betas, Folder, Optimizer


class Adam(Optimizer):
    """torch's Adam in one fused kernel, with narrow state and with updates that 16-bit weights do not lose.

    Args:
        state_bits: 4, 8, 16 or 32 for each moment. Tensors under 4,096 elements always get 32.
        seed: of the rounding noise, which never comes from torch's generator. By default it follows from the weights.
        max_grad_norm: clip by the global norm inside the step, leaving `.grad` as it is. A step whose norm is NaN or
            infinite is skipped. `last_grad_norm` then holds the norm before clipping.
        offload_dir: keep the state in files in this folder.
        compile_backend: take the portable path, compiled by this `torch.compile` back end.

    The other arguments are torch's. All but `max_grad_norm` may differ between parameter groups.
    """

    _algorithm = algorithms.ADAM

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
        """A state dict that `torch.optim.AdamW` or `Adam` loads. It takes 8 bytes of CPU memory per parameter."""
        return checkpoint.for_torch(self.state_dict(), self._keeper)


class AdamW(Adam):
    """`Adam` with decoupled weight decay, 0.01 by default: a drop-in for `torch.optim.AdamW`."""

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
        options.check_keywords(hints, type(self).__name__)
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            state_bits=state_bits,
            seed=seed,
            max_grad_norm=max_grad_norm,
            offload_dir=offload_dir,
            compile_backend=compile_backend,
            maximize=maximize,
            decoupled_weight_decay=True,
        )


class AdamW8bit(AdamW):
    """`AdamW` with 8-bit state."""

    def __init__(self, params: ParamsT, *arguments: Any, **keywords: Any) -> None:
        super().__init__(params, *arguments, **_at_width(8, keywords))


class AdamW4bit(AdamW):
    """`AdamW` with 4-bit state."""

    def __init__(self, params: ParamsT, *arguments: Any, **keywords: Any) -> None:
        super().__init__(params, *arguments, **_at_width(4, keywords))


def _at_width(bits: int, keywords: dict[str, Any]) -> dict[str, Any]:
    if keywords.get("state_bits", bits) != bits:
        raise UsageError(f"AdamW{bits}bit has {bits}-bit state; for state_bits={keywords['state_bits']!r} use AdamW")
    return keywords | {"state_bits": bits}
