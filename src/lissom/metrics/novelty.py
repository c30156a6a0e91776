"""Tells inputs that are unlike those that a model was checked on, by their length and their features."""

from dataclasses import dataclass

import numpy as np

from lissom.results import Task

# With more, a batch's product is large enough for BLAS to wake its threads.
_MOST_DIRECTIONS = 32
# Few enough that no one input can be read back from them.
_INPUTS_A_DIRECTION = 8
# The share of familiar inputs that lie beyond a limit. Each costs a pass of the original.
_BEYOND = 0.005
_SHORTER, _LONGER = 0.5, 1.2
# A token classifier has hidden features for every token, so only the first few are read.
TOKEN_FEATURES = 64


def has_hidden_features(task: Task) -> bool:
    """Whether its features are the input of its last linear layer. An embedder's are its outputs."""
    return task not in ("embedding", "tokens")


def parted(task: Task, width: int, given: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A first stage's outputs and its features (B, F). Any hidden ones follow its `width` outputs."""
    if task == "entities":
        real = given[..., :width].any(2, keepdims=True)
        return given[..., :width], (given[..., width:] * real).sum(1) / real.sum(1, dtype=given.dtype)
    if has_hidden_features(task):
        return given[:, :width], given[:, width:]
    return given, given.mean(1) if task == "tokens" else given


@dataclass(frozen=True, eq=False)
class Detector:
    """The Mahalanobis distance of features (Lee et al.), under a covariance of low rank plus noise."""

    mean: np.ndarray  # (F,)
    scale: np.ndarray  # (F,)
    directions: np.ndarray  # (F, K) in which features vary most, each shortened by how much
    limit: float
    lengths: tuple[int, int] | None = None  # of texts: the fewest and the most familiar tokens

    @classmethod
    def fit(cls, features: np.ndarray, held_out: np.ndarray, lengths: np.ndarray | None) -> Detector:
        """To `features` (N, F). The limit is set on `held_out` ones, which lie further out."""
        mean, spread = features.mean(0), features.std(0)
        # A unit that is nearly always off must not decide alone.
        spread = np.sqrt(spread**2 + 0.1 * np.mean(spread**2) + 1e-12)
        _, singular, axes = np.linalg.svd((features - mean) / spread, full_matrices=False)
        rank = max(1, min(_MOST_DIRECTIONS, len(features) // _INPUTS_A_DIRECTION, len(mean) - 1))
        variances = singular**2 / len(features) + 1e-3
        noise = (variances.sum() - variances[:rank].sum()) / max(len(mean) - rank, 1) + 1e-3
        shortened = np.sqrt(np.clip(1 - np.sqrt(noise / variances[:rank]), 0, 1))
        parts = [x.astype(np.float32) for x in (mean, 1 / spread / np.sqrt(noise), axes[:rank].T * shortened)]
        distances = cls(parts[0], parts[1], parts[2], 0).distances(held_out)
        # Few inputs say little of a tail, so the limit is at least a fence beyond the quartiles (Tukey's).
        low, high, beyond = np.quantile(distances, [0.25, 0.75, 1 - _BEYOND])
        limit, familiar = float(max(beyond, high + 3 * (high - low))), None
        if lengths is not None:
            shortest, longest = np.quantile(lengths, [_BEYOND, 1 - _BEYOND])
            familiar = int(_SHORTER * shortest), int(_LONGER * longest) + 2
        return cls(parts[0], parts[1], parts[2], limit, familiar)

    def distances(self, features: np.ndarray) -> np.ndarray:
        """(B, F) -> (B,), squared, and about 1 for familiar ones."""
        standard = (features - self.mean) * self.scale
        return np.square(standard - standard @ self.directions @ self.directions.T).mean(1)

    def is_far(self, features: np.ndarray) -> np.ndarray:
        return self.distances(features) > self.limit

    def has_odd_length(self, lengths: np.ndarray) -> np.ndarray:
        shortest, longest = self.lengths or (-np.inf, np.inf)
        return (lengths < shortest) | (lengths > longest)
