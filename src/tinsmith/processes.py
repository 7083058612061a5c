"""The processes that share a run: one, or those that torchrun started. Only the latter import torch here."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tinsmith.errors import UsageError

HAS_COLLECTIVES = ("cpu", "cuda")


@dataclass(frozen=True)
class Processes:
    """Each method but the properties must be called by all of them, in the same order."""

    rank: int = 0
    count: int = 1
    local_rank: int = 0
    joined: bool = False

    @property
    def is_main(self) -> bool:
        """The one that writes the log and talks to the user."""
        return self.rank == 0

    def total(self, *values: float) -> list[float]:
        if not self.joined:
            return list(values)
        import torch

        sums = torch.tensor(values, dtype=torch.float64, device="cpu")
        torch.distributed.all_reduce(sums)
        return sums.tolist()

    def each(self, work: Callable[[], Any]) -> list[Any]:
        """Every process's result, which JSON must be able to hold. A mistake that one finds is raised in all."""
        if not self.joined:
            return [work()]
        try:
            answer = {"result": work()}
        except UsageError as error:
            answer = {"error": [type(error).__name__, str(error.cause), str(error.remedy)]}
        answers = [json.loads(text) for text in self._gathered(json.dumps(answer).encode())]
        if errors := [each["error"] for each in answers if "error" in each]:
            name, cause, remedy = errors[0]
            kinds = {kind.__name__: kind for kind in UsageError.__subclasses__()}
            raise kinds.get(name, UsageError)(cause, remedy)
        return [each["result"] for each in answers]

    def on_main(self, work: Callable[[], Any]) -> Any:
        return self.each(work if self.is_main else lambda: None)[0]

    def _gathered(self, text: bytes) -> list[bytes]:
        """torch's own way to gather objects would unpickle what the network brings."""
        import torch

        longest = max(self.total(*(len(text) * (rank == self.rank) for rank in range(self.count))))
        own = torch.frombuffer(bytearray(text.ljust(int(longest))), dtype=torch.uint8)
        texts = [torch.empty_like(own) for _ in range(self.count)]
        torch.distributed.all_gather(texts, own)
        return [each.numpy().tobytes() for each in texts]


ALONE = Processes()


def launched() -> Processes:
    """What the environment says. A scheduler may set a rank for a job of one process, so an address is needed too."""
    if not all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")):
        return ALONE
    rank, count, local_rank = (int(os.environ.get(name, 0)) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
    return Processes(rank, count, local_rank, joined=count > 1 or "TORCHELASTIC_RUN_ID" in os.environ)


@contextmanager
def join_processes() -> Iterator[Processes]:
    processes = launched()
    if not processes.joined:
        yield processes
        return
    import torch

    # Whatever the processes tell each other goes through the CPU. NCCL starts with the first CUDA tensor.
    has_nccl = torch.cuda.is_available() and torch.distributed.is_nccl_available()
    torch.distributed.init_process_group("cpu:gloo,cuda:nccl" if has_nccl else "gloo")
    try:
        yield processes
    finally:
        torch.distributed.destroy_process_group()
