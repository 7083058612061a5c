"""Private: a C++ kernel together with its portable path and its self-test."""

import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from tinsmith.errors import KernelUnavailableError
from tinsmith.native import library
from tinsmith.native.routing import CPU, Op, Place, Route, route

# Of the 16-bit results. Only the last bits of the arithmetic differ, so nearly all round alike.
_LEAST_SHARE_EQUAL = 0.9


class Random:
    """Makes a self-test's normally distributed tensors, which are the same on any device."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._generator = torch.Generator().manual_seed(1)

    def __call__(self, dtype: torch.dtype, *shape: int, deviation: float = 1.0) -> Tensor:
        values = torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")
        return (values * deviation).to(dtype).to(self.device)

    def rows(self, dtype: torch.dtype, rows: int, width: int, gap: int) -> Tensor:
        """A matrix with `gap` unused elements after each row."""
        return self(dtype, rows, width + gap, deviation=2.0)[:, :width]


def rounds_alike(result: Tensor, expected: Tensor) -> bool:
    got, wanted = result.float(), expected.float()
    slack = 1e-5 * float(wanted.nan_to_num().abs().max()) + 1e-7
    close = torch.allclose(got, wanted, rtol=torch.finfo(expected.dtype).eps, atol=slack, equal_nan=True)
    return close and (expected.dtype == torch.float32 or bool((got == wanted).float().mean() >= _LEAST_SHARE_EQUAL))


class Kernel(Op):
    """An op of csrc/ops/ that writes into its arguments, the last of which is `emulate`.

    Args:
        name: What its launches are counted under. `tinsmith doctor` lists each kernel that a module holds.
        variants: Those that it is compiled for, such as dtypes. Any other takes the portable path.
        portable: The same in plain torch ops, with the same arguments but for `emulate`.
        cases: `cases(random, variant)` yields the arguments of small, awkward calls. Before its first use on a GPU,
            a variant must write for each what the CPU's kernel writes. Start outputs as noise, so that a gap shows.
        entry: Its name in `torch.ops.tinsmith`; by default `glu_kernel` for both `glu` and `glu_backward`.
        agree: Compares one result with the CPU's.
    """

    def __init__(
        self,
        name: str,
        variants: Iterable[Hashable],
        portable: Callable[..., None] | None,
        cases: Callable[[Random, Any], Iterable[tuple[Any, ...]]],
        *,
        entry: str | None = None,
        agree: Callable[[Tensor, Tensor], bool] = rounds_alike,
    ) -> None:
        super().__init__(name, tuple(variants), self._self_test)
        self._portable, self._cases, self._agree = portable, cases, agree
        self._entry_name = entry or f"{name.removesuffix('_backward')}_kernel"
        self._compiled = frozenset(self.variants)

    def select(self, variant: Hashable, device: torch.device, backend: str) -> Any:
        """The function that runs this variant there: the kernel, or else `portable`."""
        if variant in self._compiled:
            way = route(self, variant, device, backend)
            return self._native if way is Route.NATIVE else self._portable if way is Route.PORTABLE else self._emulated
        if backend == "native":
            raise KernelUnavailableError(f"Tinsmith has no {self.name} kernel for {variant}; use the back end 'auto'")
        return self._portable

    @functools.cached_property
    def _entry(self) -> Any:
        return getattr(library.ops(), self._entry_name).default

    def _native(self, *arguments: Any) -> None:
        self._entry(*arguments, False)

    def _emulated(self, *arguments: Any) -> None:
        self._entry(*arguments, True)

    def _results(self, place: Place, variant: Hashable) -> list[Tensor]:
        written = []
        for arguments in self._cases(Random(place.device), variant):
            self._entry(*arguments, place.emulate)
            written += [arguments[index] for index, each in enumerate(self._entry._schema.arguments) if each.is_write]
        return [tensor.cpu() for tensor in tree_leaves(written) if tensor is not None]

    def _self_test(self, place: Place, variant: Hashable) -> None:
        for index, pair in enumerate(zip(self._results(place, variant), self._results(CPU, variant), strict=True)):
            if not self._agree(*pair):
                raise RuntimeError(f"self-test failed ({variant}): result {index} differs from the CPU's")
