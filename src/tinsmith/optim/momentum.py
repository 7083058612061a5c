"""Lion and SGD: the rules that keep one moment."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from tinsmith.optim import algorithms, checkpoint
from tinsmith.optim.base import Betas, Folder, Optimizer


class Lion(Optimizer):
    """Moves each weight by `lr` against the sign of `betas[0] m + (1 - betas[0]) g`, with decoupled weight decay.

    m is the gradients' average at `betas[1]`. The keyword-only options are `Adam`'s.
    """

    _algorithm = algorithms.LION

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
    """A drop-in for `torch.optim.SGD`. Without momentum it keeps only step counts, for the rounding noise.

    The keyword-only options are `Adam`'s.
    """

    _algorithm = algorithms.SGD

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
        own = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
        }
        super().__init__(params, own, state_bits, seed, max_grad_norm, offload_dir, compile_backend, maximize, hints)

    def torch_state_dict(self) -> dict[str, Any]:
        """A state dict that `torch.optim.SGD` loads. It takes 4 bytes of CPU memory per parameter."""
        return checkpoint.for_torch(self.state_dict(), self._keeper)
