"""Holds a patched model to the eager one, on the paths that `finetune` and a user's own loop take."""

import copy

import torch
from torch.nn import functional

import tinsmith
from tinsmith.models.loading import checkpoint_activations
from tinsmith.models.scoring import Scorer, Tokens

from support.families import IGNORED, loss_and_gradients, padded_batch, tokens_of

ROWS = ((7, 1, 6), (9, 3))  # the lengths of the samples in each row


def samples():
    """Each has one token more than its length, which is only a target."""
    lengths = [length + 1 for row in ROWS for length in row]
    return tokens_of(1, sum(lengths))[0].split(lengths)


def scored_batch(*, packed):
    """As the token store makes it."""
    each = iter(samples())
    rows = [[next(each) for _ in row] for row in ROWS] if packed else [[sample] for sample in each]

    def padded(part, filler):
        joined = [torch.cat([part(sample) for sample in row]) for row in rows]
        return torch.nn.utils.rnn.pad_sequence(joined, batch_first=True, padding_value=filler)

    targets = padded(lambda sample: sample[1:], IGNORED).flatten()
    indices = (targets != IGNORED).nonzero()[:, 0]
    positions = padded(lambda sample: torch.arange(len(sample) - 1), 0) if packed else None
    return Tokens(padded(lambda sample: sample[:-1], 0), positions, indices, targets[indices])


def results_of(model, loss):
    model.zero_grad()
    loss.backward()
    return {"loss": loss.detach()} | {name: each.grad for name, each in model.named_parameters() if each.requires_grad}


def one_by_one(eager):
    """The summed loss of the samples and its gradients, from the model's own logits for each sample alone."""
    logits = [eager(input_ids=sample[None, :-1], use_cache=False).logits[0] for sample in samples()]
    targets = torch.cat([sample[1:] for sample in samples()])
    return results_of(eager, functional.cross_entropy(torch.cat(logits).float(), targets, reduction="sum"))


def as_finetune(model):
    """The same from a patched model: packed if it packs, and under activation checkpoints if it has them."""
    if model.supports_gradient_checkpointing:
        checkpoint_activations(model)
    scorer = Scorer(model)
    return results_of(model, scorer.cross_entropy(scored_batch(packed=scorer.packs)))


def positions_in_one_row():
    return torch.cat([torch.arange(len(sample) - 1) for sample in samples()])[None]


def padding_free(model, **options):
    """The same again, from a call as Trainer makes it: one row, marked by nothing but its positions."""
    inputs, targets = (torch.cat([sample[part] for sample in samples()])[None] for part in (slice(-1), slice(1, None)))
    logits = model(input_ids=inputs, **{"position_ids": positions_in_one_row()} | options).logits
    return results_of(model, functional.cross_entropy(logits[0].float(), targets[0], reduction="sum"))


def largest_error(found, expected):
    """Of any tensor, relative to its largest value. The floor is for gradients that are zero but for rounding."""
    floor = 1e-2 * max(each.abs().max() for name, each in expected.items() if name != "loss" and each is not None)
    pairs = ([torch.zeros(()) if each is None else each for each in (found[name], expected[name])] for name in expected)
    return float(torch.stack([(ours - own).abs().max() / max(own.abs().max(), floor) for ours, own in pairs]).max())


def expected_of(eager):
    """For the samples, and for a padded batch with labels. The model is left as it was."""
    return one_by_one(copy.deepcopy(eager)), loss_and_gradients(copy.deepcopy(eager), padded_batch(), use_cache=False)


def compare(model, alone, labelled):
    """Patches the model. Returns what was fused and left, whether it packs, and the error of each path."""
    report = tinsmith.patch(model)
    fused, left = (sorted({part.kind for part in parts}) for parts in (report.fused, report.left))
    packs, twins = Scorer(model).packs, [copy.deepcopy(model) for _ in range(2)]
    errors = {"finetune": largest_error(as_finetune(twins[0]), alone)}
    if packs:  # Trainer turns the cache off
        errors["padding_free"] = largest_error(padding_free(twins[1], use_cache=False), alone)
    errors["labels"] = largest_error(loss_and_gradients(model, padded_batch(), use_cache=False), labelled)
    return {"fused": fused, "left": left, "packs": packs, "errors": errors}
