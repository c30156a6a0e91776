"""Every outline that the config can state, with its size, its work and its expected divergence."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import torch
from torch import Tensor, nn

from lissom.compress.decoder.corpus import CachedTexts
from lissom.compress.decoder.layerwise import LayerwisePruner
from lissom.data.batch import Batch
from lissom.data.documents import real
from lissom.metrics.language import NextToken
from lissom.models import outline as outlines
from lissom.models.anatomy import Sublayer
from lissom.models.families.decoder import Decoder
from lissom.models.importance import Usage, measure_usage
from lissom.models.outline import UNITS, Outline
from lissom.search.shapes.sensitivity import Curve
from lissom.search.shapes.space import compounded

# The shares of each lever's units that are removed to see what it costs.
_TRIED = (0.2, 0.5)


def fisher_scores(decoder: Decoder, batches: list[Batch], seed: int) -> dict[str, Usage]:
    """Of the heads and neurons that could be cut."""
    sublayers, generator = dict[str, Sublayer](), torch.Generator().manual_seed(seed)
    cuttable = {unit for unit in UNITS if len(outlines.counts_allowed(decoder, unit)) > 1}
    for index, layer in enumerate(decoder.layers):
        own = {"heads": layer.attention, "neurons": layer.mlp}
        sublayers |= {
            f"{index}.{unit}": sublayer for unit, sublayer in own.items() if sublayer and unit in cuttable
        }

    def fisher_sample(batch: Batch) -> Tensor:
        return NextToken().fisher_sample(decoder.logits(real(batch, decoder.hidden(batch))), generator)

    return measure_usage(sublayers, fisher_sample, batches, gram=False) if sublayers else {}


@torch.no_grad()
def spare_layers(decoder: Decoder, sample: CachedTexts) -> list[int]:
    """Up to two thirds of them, from the one whose removal changes the least."""
    if not outlines.can_lose_layers(decoder):
        return []
    recorded, divergences = [decoder.calls(batch) for batch in sample.batches], []
    states, blocks = [tokens for tokens, _ in recorded], list(enumerate(decoder.blocks))

    def through(own: list[tuple[int, nn.Module]], states: list[Tensor]) -> list[Tensor]:
        for index, block in own:
            states = [calls[index](block, state) for (_, calls), state in zip(recorded, states, strict=True)]
        return states

    for index in range(len(blocks)):
        hidden = [*map(decoder.final_norm, through(blocks[index + 1 :], states))]
        divergences.append(sample.perplexity(decoder, hidden).divergence)
        states = through(blocks[index : index + 1], states)
    return np.argsort(divergences, kind="stable")[: 2 * len(blocks) // 3].tolist()


@dataclass(frozen=True)
class SearchSpace:
    """Sizes and work are shares of the original's. The first outline is the original."""

    outlines: list[Outline]
    sizes: np.ndarray
    work: np.ndarray
    divergences: np.ndarray  # nats a token, before any distillation

    @classmethod
    def priced(cls, decoder: Decoder, spare: list[int]) -> SearchSpace:
        """With no divergences yet."""
        layers, total = decoder.layers, decoder.model.num_parameters()
        whole = np.array([sum(p.numel() for p in layer.module.parameters()) for layer in layers])
        units = np.array([[outlines.units_of(layer, unit) for unit in UNITS] for layer in layers])
        each = np.array(
            [
                [
                    sum(t.numel() for t in outlines.tensors_of(layer, unit) if isinstance(t, nn.Parameter))
                    for unit in UNITS
                ]
                for layer in layers
            ]
        ) / np.maximum(units, 1)
        chosen = np.array([layer.mixture.chosen if layer.mixture else 0 for layer in layers])
        head = decoder.model.get_output_embeddings().weight.numel()
        stays = [
            tuple(sorted(set(range(len(layers))) - set(spare[:count]))) for count in range(len(spare) + 1)
        ]
        found, sizes, work = [], [], []
        for counts in product(*(outlines.counts_allowed(decoder, unit) for unit in UNITS)):
            left = whole - (each * (units - counts).clip(0)).sum(1)
            active = left - each[:, 2] * (counts[2] - chosen)
            for own in stays:
                found.append(Outline(own, *counts))
                sizes.append((total - whole.sum() + left[list(own)].sum()) / total)
                work.append(head + active[list(own)].sum())
        return cls(found, np.array(sizes), np.array(work) / work[0], np.zeros(len(found)))

    def with_divergences(
        self, pruner: LayerwisePruner, testing: CachedTexts, announce: Callable[[str], None]
    ) -> SearchSpace:
        """With each outline's divergence predicted from trials of each lever alone, on a small sample."""
        counts = np.array([(len(one.layers), one.heads, one.neurons, one.experts) for one in self.outlines])
        removed = (counts[0] - counts) / np.maximum(counts[0], 1)
        tried = {}
        for lever in np.flatnonzero(removed.any(0)):
            alone = np.flatnonzero((removed[:, lever] > 0) & (np.count_nonzero(removed, 1) == 1))
            tried[lever] = sorted({alone[np.abs(removed[alone, lever] - share).argmin()] for share in _TRIED})
        places = [place for own in tried.values() for place in own]
        pruner = replace(
            pruner, announce=lambda activity: announce(f"Trying each lever {activity[activity.index('(') :]}")
        )
        states = pruner.trial([self.outlines[place] for place in places])
        measured = {
            place: testing.perplexity(pruner.decoder, own).divergence
            for place, own in zip(places, states, strict=True)
        }
        curves = {
            lever: Curve(removed[own, lever].tolist(), [measured[place] for place in own])
            for lever, own in tried.items()
        }
        return replace(
            self,
            divergences=self.divergences
            + compounded(curve(removed[:, lever]) for lever, curve in curves.items()),
        )
