"""A language model's run as the planner sees it, and the fitting of its rows to the model and the memory."""

import bisect
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch

from tinsmith import objectives
from tinsmith.data.dataset import Dataset, load_dataset
from tinsmith.data.rows.judged import JudgedRows
from tinsmith.data.rows.lengths import Lengths, padded_size, row_lengths
from tinsmith.data.rows.store import Rows
from tinsmith.data.sources import Source
from tinsmith.data.tokens.encoder import Encoder
from tinsmith.data.tokens.pictures import PictureTokens
from tinsmith.errors import Phrase, UsageError
from tinsmith.language.model import build_model
from tinsmith.models.loading import checkpoint_activations
from tinsmith.models.opening import ModelFiles
from tinsmith.models.patching import patch
from tinsmith.models.patching.packing import SharedPrompts
from tinsmith.models.patching.replaying import replayable_layers
from tinsmith.models.scoring import Scorer, Tokens
from tinsmith.models.sight.inputs import Seen
from tinsmith.models.sight.tower import Tower
from tinsmith.models.wrappers import concrete_class
from tinsmith.planning.plan import Plan, make_plan
from tinsmith.planning.planner import Changes, MetaStep, Planner, Workload
from tinsmith.runs.settings import Settings
from tinsmith.sizes import show_size
from tinsmith.training.schedule import Schedule

_SHORTEST_USEFUL_ROW = 128
# Of a run's batches, the plan looks at as many as could hold so many tokens, within these bounds.
_SEEN_TOKENS, _LEAST_SEEN, _MOST_SEEN = 1 << 24, 32, 1024
_TOKENIZER_BYTES = 1024  # for each token of the vocabulary
_PEFT_BYTES = 80 << 20  # for its import
_MOST_TOKENS = 1 << 26  # beyond these, the dry run itself would fill the memory


class Pass(NamedTuple):
    rows: int
    width: int
    targets: int | None = None  # at worst, every input has one

    @property
    def tokens(self) -> int:
        return self.rows * self.width

    def on_meta(self) -> Tokens:
        ids = torch.empty(self.rows, self.width, dtype=torch.int64, device="meta")
        places = ids.flatten()[: self.targets]
        return Tokens(ids, None, places, places)


@dataclass(frozen=True)
class RunBatches:
    """The batches that a run will take, which follow from its settings."""

    rows: Rows
    settings: Settings
    processes: int
    is_fine: bool  # as `Rows.batch` takes it
    is_held_out: bool = False  # so that all are taken, in their order

    def fullest(self, count: int, length: int, *, packs: bool, splits: bool) -> Pass:
        """The largest pass in one process: of `count` rows, or if batches are split, of as many tokens."""
        share = -(-self.settings.batch_size // self.processes) if splits else count
        most = Pass(count, length)
        shares, found, targets = self._shares(share), Pass(1, 1), 0
        for rows in itertools.islice(shares, min(max(_SEEN_TOKENS // (share * length), _LEAST_SEEN), _MOST_SEEN)):
            batch = self.rows.batch(rows, packed=packs, fine=self.is_fine)
            found = max(found, Pass(*batch.inputs.shape), key=lambda each: each.tokens)
            targets = max(targets, len(batch.places))
            if found.tokens >= most.tokens:
                return most
        if next(shares, None) is None:
            return found._replace(targets=targets)
        # A later batch may hold the longest row too, but one long row among short ones is no batch of long ones.
        return Pass(min(-(-found.tokens // length) + 1, count), length) if packs else most

    def _shares(self, count: int) -> Iterator[list[int]]:
        size = count * self.processes
        for batch in self._batches():
            for start, rank in itertools.product(range(0, len(batch), size), range(self.processes)):
                if rows := batch[start + rank : start + size : self.processes]:
                    yield rows

    def _batches(self) -> Iterator[list[int]]:
        if self.is_held_out:
            rows, size = range(len(self.rows)), self.settings.batch_size
            return (list(rows[start : start + size]) for start in rows[::size])
        schedule = Schedule(self.settings, len(self.rows))
        return itertools.chain.from_iterable(map(schedule.batches, range(1, schedule.steps + 1)))


@dataclass(frozen=True)
class LanguageWorkload:
    files: ModelFiles
    length: int  # of the longest row
    batches: RunBatches | None = None
    splits: bool = False
    held_out: RunBatches | None = None
    pictures: PictureTokens | None = None
    device: torch.device | None = None  # on which the tower will see them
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
        scorer, objective = Scorer(model, has_pictures=self.pictures is not None), objectives.load(settings.objective)
        most = scored = Pass(*self._most(settings, rows))
        if isinstance(objective, objectives.Preference):
            tokens = held_out = self._judged_on_meta(most, objective.takes_pairs, scorer)
        elif self.batches is not None and most.width == self.length:
            most = scored = self.batches.fullest(most.rows, most.width, packs=scorer.packs, splits=self.splits)
            if self.held_out is not None:
                scored = self.held_out.fullest(rows, self.length, packs=scorer.packs, splits=self.splits)
            tokens, held_out = most.on_meta(), scored.on_meta()
        else:
            tokens = held_out = most.on_meta()

        def loss() -> torch.Tensor:
            if scored.tokens > most.tokens:
                with torch.no_grad():
                    objective.summed_loss(scorer, self._with_pictures(held_out, dtype))
            return objective.summed_loss(scorer, self._with_pictures(tokens, dtype))

        host = _TOKENIZER_BYTES * self.files.vocab_size + _PEFT_BYTES * (settings.method != "full")
        step = MetaStep(model, loss, host, list(replayable_layers(model).values()))
        if self.pictures is None:
            return step
        # The processor has a tokenizer of its own.
        host += _TOKENIZER_BYTES * self.files.vocab_size
        return replace(step, host_bytes=host, earlier_bytes=self._tower_bytes(self.pictures, dtype))

    def _tower_bytes(self, pictures: PictureTokens, dtype: torch.dtype) -> int:
        tower = Tower(self.files, pictures.processor, self.device or torch.device("cpu"), dtype)
        return tower.needs(pictures.most_pixel_values())

    def _with_pictures(self, tokens: Tokens, dtype: torch.dtype) -> Tokens:
        if self.pictures is None:
            return tokens
        is_slot, width = tokens.input_ids.bool(), self.files.config.get_text_config().hidden_size
        # Deeper features are counted, but not added: that would take the values of `is_slot`.
        depth = 1 + len(getattr(self.files.config.vision_config, "deepstack_visual_indexes", None) or ())
        values = torch.empty(depth, *is_slot.shape, width, dtype=dtype, device="meta")
        return tokens._replace(pictures=Seen(is_slot, values[0], values[:0], None))

    def _judged_on_meta(self, most: Pass, are_pairs: bool, scorer: Scorer) -> Tokens:
        """As many of the widest row. Without the data, the two samples of a pair are taken to share nothing."""
        samples, is_shared = (
            most.rows * (2 if are_pairs else 1),
            are_pairs and scorer.shares_prompts,
        )
        laid_out, shared = Pass(samples, most.width), None
        parts = [each.rows for each in (self.batches, self.held_out) if each and isinstance(each.rows, JudgedRows)]
        if is_shared:
            widest = min(max((each.widest(shared=True) for each in parts), default=2 * most.width), 2 * most.width)
            spread, laid_out = Pass(samples, widest).on_meta().input_ids, Pass(1, padded_size(most.rows * widest))
            shared = SharedPrompts(spread, None, laid_out.on_meta().indices)
        tokens = laid_out.on_meta()
        return tokens._replace(owners=tokens.labels, samples=samples, shared=shared)

    def describe_batch(self, settings: Settings) -> str:
        objective = objectives.load(settings.objective)
        noun = "pairs of " * (isinstance(objective, objectives.Preference) and objective.takes_pairs)
        rows, length = self._most(settings, settings.batch_size)
        return f"batches of up to {rows:,} {noun or 'x '}{length:,} tokens"

    def smaller_rows(self) -> Iterator[Changes]:
        length = self.length
        while (length := length // 2) >= _SHORTEST_USEFUL_ROW:
            yield {"seq_len": length}

    def _most(self, settings: Settings, count: int) -> tuple[int, int]:
        length = min(self.length, settings.seq_len or self.length)
        if self.batches is None:
            if count * length > _MOST_TOKENS:
                remedy = Phrase("lower {batch_size} or {seq_len}")
                raise UsageError(f"no device holds {count:,} x {length:,} tokens", remedy)
            return count, length
        return min(count, len(self.batches.rows)), length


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
        workload = LanguageWorkload(files, min(padded_size(dataset.longest), most), splits=splits)
        where = planner_for(workload)
        batches = RunBatches(dataset.train, settings, where.processes, where.device.type == "cpu")
        held_out = replace(batches, rows=dataset.held_out, is_held_out=True) if len(dataset.held_out) else None
        workload = replace(workload, batches=batches, held_out=held_out, pictures=encoder.pictures, device=where.device)
        return make_plan(planner_for(workload), settings)

    lengths = row_lengths(settings.seq_len, files.context_length, settings.model)
    dataset = load(lengths, resumed=resumed)
    files.check_token(dataset.largest_token)
    if settings.seq_len is None and (loss := dataset.excessive_loss(lengths.reason)):
        fix = Phrase("shorten or split those that `tinsmith data` names, or take another {model}")
        anyway = Phrase("to cut them all the same, give {seq_len} {}", lengths.example)
        raise UsageError(f"{source.path}: {loss}", Phrase("{}; {}", fix, anyway))
    plan = plan_of(dataset, lengths)
    may_cut = plan.planner.workload.splits and not (plan.fits and _holds_the_longest(plan, planner_for))
    if not may_cut or (held := _longest_held(plan, lengths.text, dataset.longest)) is None:
        return dataset, plan
    budget = plan.planner.budget
    shorter = Lengths(held, lengths.text, f"the {held:,} tokens of a row that fit in {show_size(budget.size)}")
    cut = load(shorter, resumed=resumed)
    if loss := cut.excessive_loss(shorter.reason):
        obstacle = Phrase("cut to fit, {} ({seq_len} {} cuts them all the same)", loss, held)
        return dataset, replace(plan, obstacle=obstacle)
    return cut, plan_of(cut, shorter)


def _holds_the_longest(plan: Plan, planner_for: Callable[[Workload], Planner]) -> bool:
    """A short run may never take that row. It is cut all the same, since a resumed run must find the same rows."""
    workload = plan.planner.workload
    assert isinstance(workload, LanguageWorkload)
    assert workload.batches is not None
    if isinstance(workload.batches.rows, JudgedRows):  # which are planned by their widest
        return True
    if workload.batches.fullest(1, workload.length, packs=True, splits=True).tokens >= workload.length:
        return True
    alone = replace(plan.settings, batch_size=plan.planner.processes)
    return planner_for(replace(workload, batches=None)).fits(alone, plan.planner.budget.size) is not None


def _longest_held(plan: Plan, least: int, most: int) -> int | None:
    """The most tokens that fit in a pass of one row, if at least `least` do. `most` are too many."""
    sizes = [least]
    while sizes[-1] < most:
        sizes.append(padded_size(sizes[-1] + 1))

    def is_too_long(size: int) -> bool:
        return plan.planner.fits(replace(plan.settings, seq_len=size), plan.planner.budget.size) is None

    count = bisect.bisect_left(sizes, True, hi=len(sizes) - 1, key=is_too_long)
    return sizes[count - 1] if count else None
