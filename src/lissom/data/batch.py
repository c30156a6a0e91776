"""What every kind of preprocessing makes."""

import numpy as np
import torch
from torch import Tensor

Batch = dict[str, Tensor]  # a model's keyword arguments


def batch_size(batch: Batch) -> int:
    return len(next(iter(batch.values())))


def unpadded(ids: np.ndarray) -> Batch:
    """Texts (B, L) that are all of one length."""
    tensor = torch.from_numpy(ids).long()
    return {"input_ids": tensor, "attention_mask": torch.ones_like(tensor)}
