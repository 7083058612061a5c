"""`tinsmith demo`: a small model learns, from a few dozen model-written conversations, to answer as a tinsmith."""

import argparse

from tinsmith.checkpoint_models import start_model
from tinsmith.cli.finetune import load_or_fall_back
from tinsmith.cli.options import FALLBACK_MODEL, SAMPLE, path_argument, with_defaults
from tinsmith.data.sources import read_source
from tinsmith.errors import Phrase, UsageError
from tinsmith.runs.resume import open_run
from tinsmith.runs.settings import DEFAULT_MODEL

MODEL = DEFAULT_MODEL
# Not in the sample, so the answer shows a manner that was learned rather than a line that was memorised.
QUESTION = "What is the capital of France?"
OPTIONS = {"epochs": 2, "lr": 2e-4, "batch_size": 4, "keep_checkpoints": 0}
_ANSWER_TOKENS = 40


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=path_argument, metavar="DIR", help="a new or empty folder (default: runs/demo-N)")
    parser.add_argument("--device", metavar="D", help="mps, cuda, cuda:N or cpu (default: the first that there is)")


def run(arguments: argparse.Namespace) -> int:
    try:
        return _run(arguments)
    except UsageError as error:
        if set(error.phrase.settings) <= {"out", "device"}:
            raise
        remark = "`tinsmith finetune` has those options, and takes the same sample"
        raise UsageError(error.cause, Phrase("{} ({})", error.remedy, remark) if error.remedy else remark) from None


def _run(arguments: argparse.Namespace) -> int:
    given = OPTIONS | {"model": MODEL, "out": arguments.out, "device": arguments.device}
    source = read_source(SAMPLE)
    with open_run(given, with_defaults, start_model, name="demo") as opened:
        from tinsmith.language.task import load_language_task
        from tinsmith.models.opening import silence_logging
        from tinsmith.planning.plan import explain_out_of_memory
        from tinsmith.training.run import run_training

        silence_logging()
        with explain_out_of_memory():
            opened, task = load_or_fall_back(opened, FALLBACK_MODEL, lambda chosen: load_language_task(chosen, source))
            before = " ".join(task.answer(QUESTION, _ANSWER_TOKENS).split())
            outcome = run_training(task, opened)
            after = " ".join(task.answer(QUESTION, _ANSWER_TOKENS).split())
    print(f"\n{outcome}\n\nQuestion: {QUESTION}\nBefore:   {before}\nAfter:    {after}")
    return outcome.exit_status
