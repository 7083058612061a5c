"""The errors and warnings that Tinsmith raises on purpose."""

_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"}


class UsageError(ValueError):
    """A user's mistake. The message names the cause and the remedy; the command prints it and exits 2."""


class KernelUnavailableError(RuntimeError):
    """The `native` back end was asked for, and has no working kernel for the call."""


class KernelFallbackWarning(RuntimeWarning):
    """A kernel failed to compile or failed its self-test, so its op takes the portable path."""


class NonFiniteGradientWarning(RuntimeWarning):
    """A gradient held NaN or infinity."""


def printable(message: object) -> str:
    """With no character that a terminal would obey. The name of a file or of a field may hold any."""
    return str(message).translate(_CONTROLS)


def missing_extra(purpose: str, package: str, extra: str) -> UsageError:
    return UsageError(f"{purpose} needs the {package} package; install it with: pip install 'tinsmith[{extra}]'")
