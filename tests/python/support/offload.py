"""An offloaded optimizer beside one in memory, given the same weights and gradients."""

import mmap

import torch

from tinsmith.optim import AdamW

from support.adam import assert_same_state, random

SMALL = [(101, 101), (), (0, 3), (4097,), (7,)]
# More elements than a slot of the smallest buffer holds at any width, and no whole number of blocks.
IN_PIECES = (mmap.PAGESIZE // 4 + 3, 2053)


class Twins:
    def __init__(self, folder, shapes=SMALL, *, device="cpu", dtype=torch.bfloat16, rule=AdamW, **options):
        def weights():
            return [torch.nn.Parameter(random(shape, seed=1).to(device, dtype)) for shape in shapes]

        self.weights, self.plain_weights = weights(), weights()
        self.offloaded = rule(self.weights, lr=1e-2, offload_dir=folder, **options)
        self.plain = rule(self.plain_weights, lr=1e-2, **options)
        self._steps = 0

    def step(self, count=1, *, without=()):
        for _ in range(count):
            self._steps += 1
            for index, (ours, theirs) in enumerate(zip(self.weights, self.plain_weights, strict=True)):
                gradient = random(ours.shape, seed=100 * self._steps + index).to(ours)
                ours.grad = theirs.grad = None if index in without else gradient
            self.offloaded.step()
            self.plain.step()
        return self

    def assert_equal(self):
        assert all(map(torch.equal, self.weights, self.plain_weights))
        saved, expected = self.offloaded.state_dict(), self.plain.state_dict()
        assert saved["param_groups"] == expected["param_groups"]
        assert_same_state(saved, expected)
        assert_on_disk(self.offloaded)


def assert_on_disk(optimizer):
    """Each tensor's bytes are somewhere in the file."""
    with optimizer.offload.path.open("rb") as file:
        stored = file.read()
    pages = range(0, len(stored), mmap.PAGESIZE)
    for state in optimizer.state.values():
        for name, value in state.items():
            if torch.is_tensor(value) and name != "shape" and value.numel():
                wanted = value.reshape(-1).view(torch.uint8).numpy().tobytes()
                assert any(stored.startswith(wanted, start) for start in pages), name
