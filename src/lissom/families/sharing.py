"""A copy of a user's model that takes no more memory."""

import copy
from typing import Any

from torch import nn


def sharing_tensors(model: nn.Module) -> Any:
    """Its modules are its own, so its mode, hooks and precision can change.

    Its weights must not be written.
    """
    shared = {
        id(tensor): nn.Parameter(tensor.detach(), tensor.is_floating_point()) for tensor in model.parameters()
    }
    return copy.deepcopy(model, shared)
