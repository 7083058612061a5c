"""transformers' description of a mask, turned into the few vectors that attention needs instead of a matrix."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import masking_utils

_OPERATORS = "invert and rand or ror add radd sub rsub mul rmul eq ne lt le gt ge len"


class CausalMask:
    """Passes through the model in place of the [batch, 1, queries, keys] mask.

    A model that does arithmetic on it gets the boolean tensor that it would have got for torch's attention.
    """

    ndim = 4

    def __init__(self, request: dict[str, Any], terms: dict[str, Any]) -> None:
        self._request = request
        self._dense: Tensor | None = None
        self._restarts_of: Tensor | None = None
        self._restarts: Tensor | None = None
        self._segments: Tensor | None = terms.get("segments")
        self.window: int | None = terms.get("window")
        self.overlaid = "overlaid" in terms  # the model says by its masks, not by its modules, what looks ahead
        self.shape = torch.Size((request["batch_size"], 1, request["q_length"], request["kv_length"]))
        # A static cache also hands over its empty slots.
        self.keys = request["q_offset"] + request["q_length"] - request["kv_offset"]
        self.padding = _key_padding(request, self.keys)

    def segments(self, position_ids: Tensor | None, seq_idx: Tensor | None) -> Tensor | None:
        """A number for each sample that is packed into a row; None if no row holds two.

        transformers finds them only when there is neither a padding mask nor a cache, and it makes a cache by default.
        """
        if self._segments is not None:
            return self._segments
        marks = position_ids if seq_idx is None else seq_idx
        if marks is None or marks.dim() != 2 or not marks.shape[1] == self.keys == self.shape[2]:
            return None
        if torch.compiler.is_compiling():
            return marks if marks is seq_idx else restarts(marks, self.padding)
        if self._restarts_of is not marks:  # once for all layers, since the host waits for the answer
            found = marks if marks is seq_idx else restarts(marks, self.padding)
            self._restarts_of, self._restarts = marks, found if (found != found[:, :1]).any() else None
        return self._restarts

    def replay_parts(self) -> list[Any]:
        return [value for name, value in vars(self).items() if name != "_request"]

    def dense(self) -> Tensor:
        if self._dense is None:
            self._dense = _dense(self._request, allow_is_causal_skip=False)
        assert self._dense is not None
        return self._dense

    def to(self, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(each, torch.dtype | Tensor) for each in (*args, *kwargs.values())):
            return self.dense().to(*args, **kwargs)
        return self  # attention takes the vectors to its own device

    def __getitem__(self, index: Any) -> Any:
        """Gemma 4 takes the rows of the last queries, or all, for its layers that share keys."""
        parts, whole = index if isinstance(index, tuple) else (index,), slice(None)
        if len(parts) == self.ndim and all(isinstance(each, slice) for each in parts):
            rows = range(*parts[2].indices(self.shape[2]))
            if (parts[0], parts[1], parts[3]) == (whole,) * 3 and rows.step == 1 and len(rows):
                if len(rows) == self.shape[2]:
                    return self
                start = self._request["q_offset"] + rows.start
                return _dense(self._request, q_offset=start, q_length=len(rows), allow_is_causal_skip=False)
        return self.dense()[index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.dense(), name)

    @classmethod
    def __torch_function__(cls, function: Any, _: object, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, cls.dense, (args, kwargs or {}))
        return function(*args, **kwargs)


def _delegate(name: str) -> Callable[..., Any]:
    return lambda mask, *others: getattr(mask.dense(), name)(*others)


for _operator in _OPERATORS.split():
    setattr(CausalMask, f"__{_operator}__", _delegate(f"__{_operator}__"))


@dataclass(frozen=True)
class CacheSlots:
    """Where one query stands in a cache of fixed size, which gives this to transformers as the offset of its keys."""

    places: Tensor  # [batch, 1, 1, keys]: each key's index, or for padding a number that no query reaches
    query: Tensor  # [1]: the index of the query's own key
    window: int | None  # the cache's. Some models leave it out of their mask, since a cache drops what is older.

    def __radd__(self, keys: int) -> int:
        """transformers pads an image's blocks to the last key. Any other mask function fails here, on its tensor."""
        return keys if isinstance(keys, int) else NotImplemented

    def mask(self, rule: Any) -> Tensor:
        terms = _terms(rule, decodes=True)
        if "causal" not in terms or not set(terms) <= {"causal", "window", "overlaid"}:
            raise NotImplementedError("a cache of fixed size takes only causal masks and windows")
        earlier, windows = self.places <= self.query, [*filter(None, (terms.get("window"), self.window))]
        return earlier & (self.places > self.query - min(windows)) if windows else earlier


def make_mask(
    mask_function: Any = masking_utils.causal_mask_function, q_offset: Any = 0, kv_offset: Any = 0, **request: Any
) -> CausalMask | Tensor | None:
    """What transformers calls to make the mask of Tinsmith's attention."""
    given, queries = request.get("attention_mask"), request["q_length"]
    if isinstance(given, CausalMask):  # made already, by `generate` or an outer model
        return given
    if isinstance(kv_offset, CacheSlots):
        return kv_offset.mask(mask_function)
    request.update(mask_function=mask_function, q_offset=q_offset, kv_offset=kv_offset)
    if mask_function is masking_utils.bidirectional_mask_function:
        # It is the same for every query, so one row stands for all.
        row = _dense(request, q_length=1)
        return None if row is None else row.expand(-1, -1, queries, -1)
    # When decoding, the dense mask is a single row. A compiled graph cannot read how full a static cache is.
    if queries == 1 or (torch.compiler.is_compiling() and isinstance(q_offset, Tensor)):
        return _dense(request)

    terms = _terms(mask_function)
    # Where no other condition explains it, this flag is how a model says that it works on the mask itself.
    wants_tensor = not request.get("allow_is_causal_skip", True) and set(terms) <= {"causal", "window"}
    if "causal" not in terms or "unknown" in terms or wants_tensor:
        return _dense(request)
    request["q_offset"] = int(q_offset) if isinstance(q_offset, Tensor) else q_offset
    mask = CausalMask(request, terms)
    return mask if queries <= mask.keys <= request["kv_length"] else _dense(request)


def _dense(request: dict[str, Any], **changes: Any) -> Tensor | None:
    rule = _with_blocks_in_place(request["mask_function"])
    mask: Tensor | None = masking_utils.sdpa_mask(**request | {"mask_function": rule} | changes)
    return mask


def _with_blocks_in_place(rule: Any) -> Any:
    """In a packed row, transformers looks a token's image up by its position, and so finds the first sample's."""
    maker, cells = _closure_of(rule)
    if maker == "remap_positions_for_packed_sequence" and _has_blocks(cells["mask_function"]):
        return cells["mask_function"]
    if maker in ("and_masks", "or_masks"):
        return getattr(masking_utils, maker)(*map(_with_blocks_in_place, cells["mask_functions"]))
    return rule


def _has_blocks(rule: Any) -> bool:
    maker, cells = _closure_of(rule)
    return maker == "blockwise_overlay" or any(map(_has_blocks, cells.get("mask_functions", ())))


def _terms(rule: Any, *, decodes: bool = False) -> dict[str, Any]:
    """The conditions that a key must all meet. transformers composes them from closures, which this takes apart."""
    if rule is masking_utils.causal_mask_function:
        return {"causal": True}
    maker, cells = _closure_of(rule)
    if maker == "sliding_window_overlay":
        return {"window": cells["sliding_window"]}
    if maker == "packed_sequence_mask_function":
        return {"segments": cells["packed_sequence_mask"]}
    if maker == "remap_positions_for_packed_sequence":  # within one sample, positions and indices differ by a constant
        return _terms(cells["mask_function"])
    if maker == "or_masks":
        rules = [each for each in cells["mask_functions"] if not _is_empty_overlay(each, decodes)]
        return _terms(rules[0], decodes=decodes) | {"overlaid": True} if len(rules) == 1 else {"unknown": True}
    if maker != "and_masks":
        return {"unknown": True}
    terms: dict[str, Any] = {}
    for each in cells["mask_functions"]:
        more = _terms(each, decodes=decodes)
        terms |= more | ({"unknown": True} if any(name in terms for name in more) else {})
    return terms


def _is_empty_overlay(rule: Any, decodes: bool) -> bool:
    """Gemma 3 lets the tokens of an image see each other, and asks for that even if there is no image."""
    maker, cells = _closure_of(rule)
    if maker != "blockwise_overlay":
        return False
    return decodes or (not torch.compiler.is_compiling() and cells["block_sequence_ids"].max() < 0)


def _closure_of(rule: Any) -> tuple[str | None, dict[str, Any]]:
    """The function of `masking_utils` that made the closure, and its arguments."""
    code = getattr(rule, "__code__", None)
    if code is None or code.co_filename != masking_utils.__file__ or not code.co_freevars:
        return None, {}
    cells = {name: cell.cell_contents for name, cell in zip(code.co_freevars, rule.__closure__, strict=True)}
    return code.co_qualname.split(".")[0], cells


def _key_padding(request: dict[str, Any], keys: int) -> Tensor | None:
    start = request["kv_offset"]
    padding = masking_utils.prepare_padding_mask(request.get("attention_mask"), request["kv_length"], start)
    if padding is None:
        return None
    padding = padding[:, start : start + keys].bool()
    # Without one, torch's fastest kernels can take the call.
    return None if not torch.compiler.is_compiling() and padding.all() else padding


def segments_between(bounds: Tensor, shape: tuple[int, int], padding: Tensor | None) -> Tensor:
    """Each token's sample, from flash attention's `cu_seq_lens`. Those count through all rows, padding or not."""
    indices = torch.arange(shape[0] * shape[1], device=bounds.device)
    if padding is not None:
        indices = torch.where(bounds[-1] == len(indices), indices, padding.to(bounds.device).flatten().cumsum(0) - 1)
    return torch.searchsorted(bounds.long(), indices, right=True, out_int32=True).view(shape)


def restarts(position_ids: Tensor, padding: Tensor | None) -> Tensor:
    """How many samples end before each token. The positions of padding are arbitrary, and start nothing.

    Multimodal positions are [axes, rows, length]. Within an image some axes fall or are 0, but never all.
    """
    axes = position_ids if position_ids.dim() == 3 else position_ids[None]
    real = torch.ones_like(axes[0], dtype=torch.bool) if padding is None else padding.to(position_ids.device)
    falls = (axes < axes.roll(1, 2)).all(0) & real.roll(1, 1)
    starts = ((axes == 0).all(0) | falls) & real & (real.cumsum(1) > 1)
    return starts.cumsum(1, dtype=torch.int32)
