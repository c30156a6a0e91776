"""What every kind of preprocessing makes."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

Batch = dict[str, Tensor]  # a model's keyword arguments


def batch_size(batch: Batch) -> int:
    return len(next(iter(batch.values())))


def lengths_of(batch: Batch) -> np.ndarray:
    """(B,) the tokens of each text, or zeros."""
    if "attention_mask" not in batch:
        return np.zeros(batch_size(batch), int)
    return (batch["attention_mask"].numpy(force=True) > 0).sum(1)


def rows_of(batch: Batch, rows: np.ndarray) -> Batch:
    """These ascending rows, without padding that only the others needed."""
    if len(rows) == batch_size(batch):
        return batch
    part = {name: x[torch.from_numpy(rows).to(x.device)] for name, x in batch.items()}
    if "attention_mask" not in part:
        return part
    used = int(part["attention_mask"].any(0).nonzero().max()) + 1
    return {name: x[:, :used] for name, x in part.items()}


def unpadded(ids: np.ndarray) -> Batch:
    """Texts (B, L) that are all of one length."""
    tensor = torch.from_numpy(ids).long()
    return {"input_ids": tensor, "attention_mask": torch.ones_like(tensor)}


def at_length(outputs: torch.Tensor, length: int) -> torch.Tensor:
    """A token classifier's (B, L, C), cut or padded with zeros."""
    return torch.nn.functional.pad(outputs, (0, 0, 0, length - outputs.shape[1]))


def concatenated(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    """The outputs for several batches. Those that have a row for each token are padded to the longest."""
    longest = max(part.shape[1] for part in parts)
    return torch.cat([part if part.shape[1] == longest else at_length(part, longest) for part in parts])
