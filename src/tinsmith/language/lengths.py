"""Fits a run's rows to the model and the memory. Unasked, an example is cut only where one of them cannot hold it."""

import bisect
from collections.abc import Callable
from dataclasses import replace

from tinsmith.data.dataset import Dataset, load_dataset
from tinsmith.data.rows.lengths import Lengths, padded_size, row_lengths
from tinsmith.data.sources import Source
from tinsmith.data.tokens.encoder import Encoder
from tinsmith.errors import Phrase, UsageError
from tinsmith.language.workload import LanguageWorkload
from tinsmith.models.opening import ModelFiles
from tinsmith.planning.plan import Plan, make_plan
from tinsmith.planning.planner import Planner, Workload
from tinsmith.runs.settings import Settings
from tinsmith.sizes import show_size


def plan_rows(
    settings: Settings,
    files: ModelFiles,
    source: Source,
    encoder: Encoder,
    planner_for: Callable[[Workload], Planner],
    held_out_tokens: int,
    resumed: str | None = None,
) -> tuple[Dataset, Plan]:
    """The plan need not fit. If it does not, no cut that a run accepts would make it."""

    def load(lengths: Lengths) -> Dataset:
        return load_dataset(
            source, encoder, lengths, settings.held_out, held_out_tokens=held_out_tokens, resumed=resumed
        )

    def plan_of(dataset: Dataset, lengths: Lengths) -> Plan:
        splits = settings.seq_len is None and dataset.stats.longest > 0
        most = lengths.example if dataset.stats.longest else lengths.text
        workload = LanguageWorkload(files, min(padded_size(dataset.longest), most), dataset.train, splits)
        return make_plan(planner_for(workload), settings)

    lengths = row_lengths(settings.seq_len, files.context_length, settings.model)
    dataset = load(lengths)
    files.check_token(dataset.largest_token)
    if settings.seq_len is None and (loss := dataset.excessive_loss(lengths.reason)):
        fix = Phrase("shorten or split those that `tinsmith data` names, or take another {model}")
        anyway = Phrase("to cut them all the same, give {seq_len} {}", lengths.example)
        raise UsageError(f"{source.path}: {loss}", Phrase("{}; {}", fix, anyway))
    plan = plan_of(dataset, lengths)
    if (
        plan.fits
        or not plan.planner.workload.splits
        or (held := _longest_held(plan, lengths.text, dataset.longest)) is None
    ):
        return dataset, plan
    budget = plan.planner.budget
    shorter = Lengths(held, lengths.text, f"the {held:,} tokens of a row that fit in {show_size(budget.size)}")
    cut = load(shorter)
    if loss := cut.excessive_loss(shorter.reason):
        return dataset, replace(
            plan, obstacle=Phrase("cut to fit, {} ({seq_len} {} cuts them all the same)", loss, held)
        )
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
