"""An embedding whose weight is also the output head's, with one gradient for both."""

from torch import Tensor, nn

from tinsmith.nn.embedding_gradient import shared_gradient as shared_gradient


def embed_tied(embedding: nn.Module, weight: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """`embedding(tokens)`, and what the head must use in place of `weight`."""
    with shared_gradient(embedding) as tied:
        embedded = embedding(tokens)
    return embedded, tied.weight
