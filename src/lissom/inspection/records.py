"""What `inspect` found, as the report takes it."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pandas as pd

Tables = dict[str, pd.DataFrame]
Section = Literal["maps", "heat", "importance", "depth", "similarity", "load", "differences"]

MEANINGS = {
    "importance": "Estimated divergence of the output without the head",
    "ablation": "Measured divergence of the output without the head",
    "entropy": "Entropy of the weights, in nats: high where they are spread out",
    "focus": "The largest weight over the mean one",
    "maximum": "The largest weight",
    "variance": "Variance of the weights",
    "previous_token": "Weight on the token before",
    "duplicate_token": "Weight on an earlier use of the same token",
    "induction": "Weight on what followed an earlier use of the same token",
    "sink": "Weight on a text's first token, or from patches on the class and register tokens",
    "self": "Weight of a token on itself",
    "local": "Weight on the three tokens to each side, or the eight patches around",
    "broad": "The share of the keys that the weights are in effect spread over",
    "distance": "Mean distance from a patch to those that it reads, in pixels",
    "class_mass": "Weight that the class token leaves on itself",
    "register_mass": "Weight that the class token leaves on register and distillation tokens",
    "artefact_mass": "Weight on patch tokens of unusually high norm",
    "centre_x": "Centre of mass, from 0 at the left to 1 at the right",
    "centre_y": "Centre of mass, from 0 at the top to 1 at the bottom",
    "top_left": "Weight in the top left quadrant",
    "top_right": "Weight in the top right quadrant",
    "bottom_left": "Weight in the bottom left quadrant",
    "bottom_right": "Weight in the bottom right quadrant",
    "edges": "Correlation with each patch's mean slope of brightness",
    "texture": "Correlation with each patch's spread of brightness",
    "foreground": "Correlation with the first principal component of the patch features",
}
REPEATED_TOKENS = "Repeated random tokens"


@dataclass(frozen=True)
class Finding:
    """A sentence, and where the report shows it."""

    text: str
    section: Section
    dataset: str | None = None
    layer: int | None = None
    head: int | None = None
    statistic: str | None = None


@dataclass(frozen=True)
class Route:
    """Where one text's T tokens went: by layer, their experts and weights (T, k), the heaviest first."""

    tokens: list[str]
    experts: dict[int, np.ndarray] = field(default_factory=dict)
    weights: dict[int, np.ndarray] = field(default_factory=dict)
