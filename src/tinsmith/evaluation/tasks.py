"""Tasks of EleutherAI's lm-eval, which builds the prompts and computes the scores. Tinsmith only loads the model."""

import copy
import difflib
import logging
import math
import random
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import functional

from tinsmith.data.rows.lengths import padded_size
from tinsmith.errors import Phrase, Setting, UsageError, missing_extra

try:
    import lm_eval
    from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager
except ImportError as error:
    raise missing_extra(Setting("tasks"), error.name or "lm-eval", "eval") from None

_LOADING_REMEDY = "check the task's file, the path of its data (from the working directory), and the network"
_TASK_SUFFIXES = (".yaml", ".yml")
_GROUP_NAME = re.compile(r"""^group:\s*["']?([^\s"'#]+)""", re.MULTILINE)


class Tasks:
    """Names, patterns, task files and folders of them. Their data is fetched here, before any weights are read."""

    def __init__(
        self, names: Sequence[str], include_path: Path | None = None, num_fewshot: int | None = None, **flags: Any
    ) -> None:
        self._flags = flags  # `limit` and `apply_chat_template`, as lm-eval takes them
        # It warns of every model that it did not load itself.
        logging.getLogger(HFLM.__module__).setLevel(logging.ERROR)
        with _explained("cannot load the tasks", _LOADING_REMEDY):
            manager, specs = _resolve(names, include_path)
            transformers.set_seed(DEFAULT_OTHER_SEED)
            random.seed(DEFAULT_RANDOM_SEED)
            self._loaded = manager.load(specs)
        # Some tasks shuffle their choices as they go. Each model gets those that lm-eval's own command would give it.
        self._shuffling = random.getstate()
        for name, task in self._loaded["tasks"].items():
            if getattr(task, "UNSAFE_CODE", False):
                cause = f"{name} runs code that the model writes, which Tinsmith never does"
                raise UsageError(cause, "use lm-eval itself")
            own = task.get_config("num_fewshot")  # a task that says 0 means it
            task.set_config("num_fewshot", (own or 0) if own == 0 or num_fewshot is None else num_fewshot)

    def of(self, model: Any, tokenizer: Any, batch_size: int) -> dict[str, dict[str, Any]]:
        """For each task and group, its metrics under lm-eval's names."""
        transformers.set_seed(DEFAULT_OTHER_SEED)
        random.setstate(self._shuffling)
        for task in self._loaded["tasks"].values():
            task.set_fewshot_seed(DEFAULT_OTHER_SEED)
        with _explained("lm-eval cannot score the tasks", Phrase("check the task's file and {num_fewshot}")):
            own = copy.deepcopy(tokenizer)  # lm-eval may add a padding token to it
            wrapped = _FewShapes(model, tokenizer=own, backend="causal", batch_size=batch_size)
            found = lm_eval.evaluate(wrapped, self._loaded, fewshot_as_multiturn=True, log_samples=False, **self._flags)
        return {name: metrics for name, result in found["results"].items() if (metrics := _metrics(result))}


class _FewShapes(HFLM):  # type: ignore[misc]
    def _model_call(self, inps: Tensor) -> Tensor:
        """A GPU keeps a graph for each shape. A causal model cannot see what is added on the right."""
        length = inps.shape[1]
        width = length if self.device.type == "cpu" else min(padded_size(length), self.max_length)
        with torch.no_grad():  # a layer that fills a cache could not be replayed
            logits: Tensor = self.model(functional.pad(inps, (0, max(width - length, 0))), use_cache=False).logits
        return logits[:, :length]


def _resolve(names: Sequence[str], include_path: Path | None) -> tuple[Any, list[str]]:
    """Indexing lm-eval's own thousands of tasks is slow, so it is done only if one may be meant."""
    folders = [include_path] if include_path else []
    specs: list[str] = []
    plain: list[str] = []
    for name in names:
        path = Path(name).expanduser()
        if path.is_dir() and (found := TaskManager(include_path=path, include_defaults=False).all_subtasks):
            folders.append(path)
            specs += found
        elif path.is_file() and path.suffix.lower() in _TASK_SUFFIXES:
            # lm-eval finds a group and its members only by their names.
            if group := _GROUP_NAME.search(path.read_text(encoding="utf-8-sig")):
                folders.append(path.parent)
                plain.append(group[1])
            else:
                specs.append(str(path))
        elif "/" in name or path.suffix.lower() in _TASK_SUFFIXES:
            raise UsageError(f"{name} is neither a task's YAML file nor a folder with any", Phrase("check {tasks}"))
        else:
            plain.append(name)
    manager = TaskManager(include_path=folders, include_defaults=False)
    if not set(plain) <= set(manager.all_subtasks):
        manager = TaskManager(include_path=folders)
    for name in plain:
        if not (found := manager.match_tasks([name])):
            if Path(name).is_dir():
                raise UsageError(f"the folder {name} has no task in a .yaml file", Phrase("name its file in {tasks}"))
            near = difflib.get_close_matches(name, manager.all_tasks)
            remedy = f"did you mean {', '.join(near)}?" if near else "`lm-eval ls tasks` lists them"
            raise UsageError(f"lm-eval has no task {name!r}", remedy)
        specs += found
    return manager, list(dict.fromkeys(specs))


def _metrics(found: dict[str, Any]) -> dict[str, float | None]:
    """lm-eval names a metric "name,filter", and gives a word for an error that it cannot estimate."""
    return {
        key.removesuffix(",none"): float(value) if isinstance(value, int | float) and math.isfinite(value) else None
        for key, value in found.items()
        if "," in key
    }


@contextmanager
def _explained(what: str, remedy: str | Phrase) -> Iterator[None]:
    try:
        with redirect_stdout(sys.stderr):
            yield
    except Exception as error:  # a task is a program, and can fail in any way
        if isinstance(error, UsageError | MemoryError) or (isinstance(error, RuntimeError) and "memory" in str(error)):
            raise  # these have messages of their own
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise UsageError(f"{what} ({type(error).__name__}: {cause})", remedy) from error
