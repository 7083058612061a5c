"""The tensors of offloaded state."""

from typing import Any, cast

import torch
from torch import Tensor


class FileBacked(Tensor):
    """A CPU tensor whose bytes are those of the optimizer's file. Views, copies and pickles of it are plain tensors.

    `.to(device)` leaves it where it is. accelerate and Lightning move an optimizer's whole state to the device that
    way, which is the peak that offloading is there to avoid. `.detach().to(device)` does make a copy.
    """

    __torch_function__ = cast(Any, torch._C._disabled_torch_function_impl)

    def to(self, *arguments: Any, **keywords: Any) -> Tensor:
        _, dtype, _, memory_format = torch._C._nn._parse_to(
            *arguments, **{name: value for name, value in keywords.items() if name != "copy"}
        )
        if dtype in (None, self.dtype) and memory_format is None and not keywords.get("copy"):
            return self
        return self.detach().to(*arguments, **keywords)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()
