"""What each preference objective teaches a real model, at its default rate and on either side of it.

The pairs are model-written: asked to choose between an animal and a thing, the chosen answer takes the animal. The
held-out pairs have other animals and things, and other questions, so no word that was trained on tells the answer.
"""

import copy
import json
import random
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from tinsmith.bench.harness import Request, Row, Table, failure_note, in_subprocess
from tinsmith.data.rows.lengths import row_lengths
from tinsmith.data.sources import read_source
from tinsmith.evaluation.preferences import Agreement
from tinsmith.language.task import load_language_task
from tinsmith.models.opening import open_model, silence_logging
from tinsmith.objectives import PREFERENCE_RATES
from tinsmith.runs.optimizers import make_optimizer
from tinsmith.runs.settings import Settings
from tinsmith.training.loop import train, trainable_parameters
from tinsmith.training.schedule import Schedule

_ANIMALS = (
    "horse rabbit eagle salmon tiger sheep frog whale monkey goat duck wolf snake bear deer owl shark camel pig fox "
    "lion turtle cow spider dolphin elephant parrot rat chicken donkey squirrel crab cat goose lizard zebra bee dog "
    "pigeon leopard"
)
_THINGS = (
    "hammer lamp kettle ladder pencil clock bucket mirror chair spoon rope candle bottle pillow wallet basket drum key "
    "blanket helmet camera knife towel piano carpet umbrella plate bicycle table guitar shovel jacket radio brush "
    "sofa ring bowl needle oven map"
)
_QUESTIONS = (
    "Which would you pick, the {} or the {}?",
    "Choose one: the {} or the {}.",
    "I can draw the {} or the {}. Which should it be?",
    "For a story, is the {} or the {} the better subject?",
    "Between the {} and the {}, what is your choice?",
    "Should the poster show the {} or the {}?",
    "Decide for me: the {}, or the {}?",
    "We need a logo. Do we use the {} or the {}?",
)
_ANSWERS = ("I would pick the {}.", "The {}, I think.", "My choice is the {}.", "Go with the {}. It is a good choice.")
_HELD_OUT_ONE_IN = 4
_HELD_OUT_PAIRS = 256
_PAIRS_IN_A_STEP = 8
_SCORED_ROWS = 32
_RATE_FACTORS = (0.25, 1, 4)


def run(request: Request) -> Iterator[Table]:
    steps, model = request.steps or 64, request.demo.model
    with request.folder() as folder:
        data, held_out = folder / "pairs.jsonl", folder / "held_out.jsonl"
        _write_pairs(data, steps * _PAIRS_IN_A_STEP, is_held_out=False)
        _write_pairs(held_out, _HELD_OUT_PAIRS, is_held_out=True)
        shared = {"steps": steps, "held_out": 0, "device": str(request.device)}
        runs = [
            Settings(model, data, objective=objective, method=method, **shared)  # type: ignore[arg-type]
            for objective in PREFERENCE_RATES
            for method in ("lora", "full")
            if request.wants(f"{objective}, {method}")
        ]
        # On a card, such small steps wait for the host.
        with ThreadPoolExecutor(len(runs) + 1 if request.device.type == "cuda" else 1) as pool:
            found = pool.map(lambda settings: in_subprocess(_at_each_rate, settings, held_out), runs)
            rows = [row for each in found for row in each]
    title = f"Agreement of {model} with {_HELD_OUT_PAIRS} held-out pairs, before and after {steps} steps"
    yield Table(title, rows, note="The loss is the chosen answers' cross-entropy.")


def _write_pairs(path: Path, count: int, *, is_held_out: bool) -> None:
    choice = random.Random(is_held_out).choice
    animals, things, questions = (
        [each for at, each in enumerate(items) if (at % _HELD_OUT_ONE_IN == 0) == is_held_out]
        for items in (_ANIMALS.split(), _THINGS.split(), _QUESTIONS)
    )
    with path.open("w") as file:
        for _ in range(count):
            options, answer = [choice(animals), choice(things)], choice(_ANSWERS)
            prompt = choice(questions).format(*options[:: choice((1, -1))])
            chosen, rejected = map(answer.format, options)
            print(json.dumps({"prompt": prompt, "chosen": chosen, "rejected": rejected}), file=file)


def _at_each_rate(settings: Settings, held_out: Path) -> list[Row]:
    silence_logging()
    rows = []
    for rate in (settings.lr * factor for factor in _RATE_FACTORS):
        rows.append(Row(f"{settings.objective}, {settings.method}, {rate:.3g}"))
        try:
            rows[-1].figures = _learned(replace(settings, lr=rate), held_out)
        except Exception as error:
            rows[-1].note = failure_note(error)
    return rows


def _learned(settings: Settings, held_out: Path) -> dict[str, float]:
    settings = replace(settings, batch_size=_PAIRS_IN_A_STEP * (2 if settings.objective == "kto" else 1))
    task = load_language_task(settings, read_source(settings.data, objective=settings.objective))
    assert task.baselines is not None
    files = open_model(settings.model)
    start = Agreement(read_source(held_out, objective="dpo"), files, row_lengths(None, files.context_length, ""))
    end, before = copy.copy(start), start.of(task.model, task.precision, _SCORED_ROWS)
    schedule = Schedule(settings, task.row_count())
    task.baselines.prepare(task, schedule.first_batches(), settings.batch_size, {})
    for _ in train(task, make_optimizer(list(trainable_parameters(task).values()), settings), schedule):
        pass
    after = end.of(task.model, task.precision, _SCORED_ROWS)
    figures = {"accuracy before": before["accuracy"], "after": after["accuracy"]}
    figures["by reward"] = end.against(start, settings.beta)["reward_accuracy"]
    return figures | {"loss before": before["loss"], "loss after": after["loss"]}
