"""Copies of a user's model, one of which takes no more memory."""

import copy
from typing import Any

from torch import nn


def copied(model: nn.Module, shared: dict[int, Any] | None = None) -> Any:
    """A deep copy, but for the objects in `shared`, by the id of those that they stand for."""
    # The card of a sentence-transformers model holds its trainer, and so its training data.
    card = getattr(model, "model_card_data", None)
    return copy.deepcopy(model, (shared or {}) | {id(card): card})


def sharing_tensors(model: nn.Module) -> Any:
    """Its modules are its own, so its mode, hooks and precision can change.

    Its weights must not be written.
    """
    shared = {
        id(tensor): nn.Parameter(tensor.detach(), tensor.is_floating_point()) for tensor in model.parameters()
    }
    return copied(model, shared)
