"""A model that is replayed, beside its twin that is not."""

import copy
import os
from pathlib import Path

import torch

import tinsmith
from tinsmith.models.loading import checkpoint_activations
from tinsmith.models.patching.replaying import layers_of
from tinsmith.replay.tape import Tape

from support.tiny_model import VOCABULARY_SIZE


def batch_of(seed, rows=2, length=12, form="plain"):
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.randint(4, VOCABULARY_SIZE, (rows, length), generator=generator)
    cuts = torch.randint(1, length - 1, (rows, 1), generator=generator)
    places = torch.arange(length)
    extra = {
        "plain": {},
        "packed": {"position_ids": torch.where(places < cuts, places, places - cuts)},
        "padded": {"attention_mask": (places <= cuts).long()},
        "late": {"position_ids": places + 7 * cuts},
    }
    return {"input_ids": tokens, "labels": tokens} | extra[form]


class Twins:
    def __init__(self, model, *, checkpointed=False, device="cpu"):
        self.device = torch.device(device)
        self.eager, self.replayed = self.models = [copy.deepcopy(model).to(device) for _ in range(2)]
        for each in self.models:
            if checkpointed:
                checkpoint_activations(each)
            tinsmith.patch(each, replay=each is self.replayed)
        self.layers = layers_of(self.replayed)

    @property
    def replays(self):
        return sum(tape.replays for tape in self.layers.tapes)

    def step(self, batch, seed=0):
        """Asserts that both get the same loss and gradients, and leave the generator alike. Then moves the weights."""
        batch = {name: each.to(self.device) for name, each in batch.items()}
        outcomes = []
        for model in self.models:
            torch.manual_seed(seed)
            loss = model(**batch, use_cache=False).loss
            if loss.requires_grad:
                loss.backward()
            grads = {name: each.grad for name, each in model.named_parameters()}
            outcomes.append(grads | {"loss": loss.detach(), "draw": torch.rand(2, device=self.device)})
            with torch.no_grad():
                for each in model.parameters():
                    if each.grad is not None:
                        each.sub_(each.grad.clamp(-1, 1), alpha=0.01)
            model.zero_grad()
        exact = {"rtol": 0, "atol": 0} if self.device.type == "cpu" else {"rtol": 1e-3, "atol": 1e-4}
        torch.testing.assert_close(outcomes[1], outcomes[0], **exact)


def count_replays(assign=setattr):
    """Each adds a byte to replays-RANK.txt."""
    real, log = Tape.__call__, Path(f"replays-{os.environ.get('RANK', '0')}.txt").absolute()
    log.write_text("")

    def counted(tape, inputs):
        with log.open("a") as file:
            file.write(".")
        return real(tape, inputs)

    assign(Tape, "__call__", counted)
