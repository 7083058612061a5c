"""Keeps long GPU work clear of the watchdog of macOS."""

import torch


def end_command_buffer(device: torch.device) -> None:
    """macOS's watchdog also kills a long run of short dispatches, and torch's C interface cannot commit them."""
    if device.type == "mps":
        torch.ops.tinsmith._end_command_buffer()


# As an op, so that a tape has it too.
_library = torch.library.Library("tinsmith", "FRAGMENT")
_library.define("_end_command_buffer() -> ()")
_library.impl("_end_command_buffer", lambda: torch.mps.synchronize(), "CompositeExplicitAutograd")
