"""Which of a photo's patches are still tokens of their own, layer by layer."""

import numpy as np
import torch
from torch import Tensor

from lissom.nn.block import Selector
from lissom.nn.encoder import Encoder
from lissom.nn.tokens import Selection


def _by_schedule(model: Encoder, pixel_values: Tensor) -> dict[int, Tensor]:
    selections = list[Selection]()
    selectors = [module for module in model.modules() if isinstance(module, Selector)]
    hooks = [one.register_forward_hook(lambda _, __, chosen: selections.append(chosen)) for one in selectors]
    try:
        model(pixel_values)
    finally:
        for hook in hooks:
            hook.remove()
    reducing = [index for index, layer in enumerate(model.spec.layers) if layer.tokens]
    origins, kept = torch.arange(model.spec.flow[0][0]).expand(len(pixel_values), -1), {}
    for index, selection in zip(reducing, selections, strict=True):
        kept[index] = origins = origins.gather(1, selection.kept.cpu())
    return kept


def _by_gates(model: Encoder, pixel_values: Tensor) -> dict[int, Tensor]:
    _, visits = model.visit({"pixel_values": pixel_values})
    return {
        index: torch.where(visit.present > 0, visit.origins, visit.origins[:, :1]).cpu()
        for index, visit in enumerate(visits)
        if model.spec.gates[index].tokens
    }


@torch.no_grad()
def surviving_patches(model: Encoder, pixel_values: Tensor) -> dict[int, np.ndarray]:
    """For each layer that reduces tokens, a mask (B, rows, columns)."""
    spec, stem = model.spec, model.spec.stem
    if any(layer.pooled for layer in spec.layers):
        return {}
    nothing = torch.zeros(len(pixel_values), stem.prefix + stem.patches, dtype=torch.bool)
    pixel_values = pixel_values.to(model.device)
    return {
        index: nothing.scatter(1, origins, True)[:, stem.prefix :].unflatten(1, stem.grid).numpy()
        for index, origins in (_by_gates if spec.gates else _by_schedule)(model, pixel_values).items()
    }
