"""A language model's run as the planner sees it, and the fitting of its rows to the model and the memory."""

import bisect
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch

from tinsmith import objectives
from tinsmith.data.dataset import Dataset, load_dataset
from tinsmith.data.rows.lengths import Lengths, padded_size, row_lengths
from tinsmith.data.rows.store import Rows
from tinsmith.data.sources import Source
from tinsmith.data.tokens.encoder import Encoder
from tinsmith.errors import Phrase, UsageError
from tinsmith.language.model import build_model
from tinsmith.models.loading import checkpoint_activations
from tinsmith.models.opening import ModelFiles
from tinsmith.models.patching import patch
from tinsmith.models.scoring import Scorer, Tokens
from tinsmith.models.wrappers import concrete_class
from tinsmith.planning.plan import Plan, make_plan
from tinsmith.planning.planner import Changes, MetaStep, Planner, Workload
from tinsmith.runs.settings import Settings
from tinsmith.sizes import show_size

_SHORTEST_USEFUL_ROW = 128
_SAMPLED_BATCHES = 32
_TOKENIZER_BYTES = 1024  # for each token of the vocabulary
_PEFT_BYTES = 80 << 20  # for its import
_MOST_TOKENS = 1 << 26  # beyond these, the dry run itself would fill the memory


@dataclass(frozen=True)
class LanguageWorkload:
    files: ModelFiles
    length: int  # of the longest row
    rows: Rows | None = None
    splits: bool = False
    can_shard = True

    @property
    def can_checkpoint(self) -> bool:
        return bool(concrete_class(self.files.config).supports_gradient_checkpointing)

    def meta_step(self, settings: Settings, dtype: torch.dtype, rows: int, checkpoints: bool) -> MetaStep:
        model = build_model(
            settings, self.files, dtype, torch.device("meta"), sharded=settings.parallel == "fsdp"
        ).train()
        patch(model)
        if checkpoints:
            checkpoint_activations(model)
        scorer, objective = Scorer(model), objectives.load(settings.objective)
        ids = torch.empty(self._shape(settings, rows, scorer.packs), dtype=torch.int64, device="meta")
        tokens = Tokens(ids, None, ids.flatten(), ids.flatten())  # at worst, every input has a target
        host = _TOKENIZER_BYTES * self.files.vocab_size + _PEFT_BYTES * (settings.method != "full")
        return MetaStep(model, lambda: objective.summed_loss(scorer, tokens), host)

    def describe_batch(self, settings: Settings) -> str:
        return "batches of up to {:,} x {:,} tokens".format(*self._shape(settings, settings.batch_size, packs=False))

    def smaller_rows(self) -> Iterator[Changes]:
        length = self.length
        while (length := length // 2) >= _SHORTEST_USEFUL_ROW:
            yield {"seq_len": length}

    def _shape(self, settings: Settings, count: int, packs: bool) -> tuple[int, int]:
        length = min(self.length, settings.seq_len or self.length)
        if self.rows is None:
            if count * length > _MOST_TOKENS:
                remedy = Phrase("lower {batch_size} or {seq_len}")
                raise UsageError(f"no device holds {count:,} x {length:,} tokens", remedy)
            return count, length
        count = min(count, len(self.rows))
        if packs and length == self.length:
            # One long row among short ones must not count as a batch of long ones.
            samples = (random.Random(seed).sample(range(len(self.rows)), count) for seed in range(_SAMPLED_BATCHES))
            fullest = max(self.rows.batch(rows, packed=True).inputs.size for rows in samples)
            count = min(count, -(-fullest // length) + 1)
        return count, length


def plan_rows(
    settings: Settings,
    files: ModelFiles,
    source: Source,
    encoder: Encoder,
    planner_for: Callable[[Workload], Planner],
    held_out_tokens: int,
    resumed: str | None = None,
) -> tuple[Dataset, Plan]:
    """Unasked, an example is cut only where the model or the memory cannot hold it.

    The plan need not fit. If it does not, no cut that a run accepts would make it.
    """
    load = partial(load_dataset, source, encoder, held_out=settings.held_out, held_out_tokens=held_out_tokens)

    def plan_of(dataset: Dataset, lengths: Lengths) -> Plan:
        splits = settings.seq_len is None and dataset.stats.longest > 0
        most = lengths.example if dataset.stats.longest else lengths.text
        workload = LanguageWorkload(files, min(padded_size(dataset.longest), most), dataset.train, splits)
        return make_plan(planner_for(workload), settings)

    lengths = row_lengths(settings.seq_len, files.context_length, settings.model)
    dataset = load(lengths, resumed=resumed)
    files.check_token(dataset.largest_token)
    if settings.seq_len is None and (loss := dataset.excessive_loss(lengths.reason)):
        fix = Phrase("shorten or split those that `tinsmith data` names, or take another {model}")
        anyway = Phrase("to cut them all the same, give {seq_len} {}", lengths.example)
        raise UsageError(f"{source.path}: {loss}", Phrase("{}; {}", fix, anyway))
    plan = plan_of(dataset, lengths)
    may_cut = not plan.fits and plan.planner.workload.splits
    if not may_cut or (held := _longest_held(plan, lengths.text, dataset.longest)) is None:
        return dataset, plan
    budget = plan.planner.budget
    shorter = Lengths(held, lengths.text, f"the {held:,} tokens of a row that fit in {show_size(budget.size)}")
    cut = load(shorter, resumed=resumed)
    if loss := cut.excessive_loss(shorter.reason):
        obstacle = Phrase("cut to fit, {} ({seq_len} {} cuts them all the same)", loss, held)
        return dataset, replace(plan, obstacle=obstacle)
    return cut, plan_of(cut, shorter)


def _longest_held(plan: Plan, least: int, most: int) -> int | None:
    """The most tokens that fit in a pass of one row, if that is from `least` to below `most`."""
    sizes = [least]
    while sizes[-1] < most:
        sizes.append(padded_size(sizes[-1] + 1))

    def is_too_long(size: int) -> bool:
        return plan.planner.fits(replace(plan.settings, seq_len=size), plan.planner.budget.size) is None

    count = bisect.bisect_left(sizes, True, key=is_too_long)
    return sizes[count - 1] if 0 < count < len(sizes) else None
