"""RoPE whose frequencies depend on the length. Its module asks the device for that length in each pass."""

import functools
import inspect

from torch import nn

from tinsmith.generation.overriding import Forwards


def settled_angles(model: nn.Module) -> Forwards:
    """Each such module without the decorator that asks, since steps keep the frequencies of their prompt's pass.

    Dynamic RoPE changes only beyond the model's positions, and at LongRoPE's switch the decoder reads all rows again.
    """
    changing = (each for each in model.modules() if vars(each).get("rope_type") in ("dynamic", "longrope"))
    plain = (each for each in changing if "forward" not in vars(each))
    return {each: functools.partial(inspect.unwrap(type(each).forward), each) for each in plain}
