"""The tables about experts."""

import math
from collections.abc import Iterable, Sequence
from itertools import combinations

import numpy as np
import pandas as pd
import torch
from scipy import stats

from lissom.data.texts import TextPreprocessing
from lissom.inspection import differences
from lissom.inspection.dataset import Observation
from lissom.inspection.records import Route, Tables
from lissom.inspection.subject import Subject
from lissom.models.routing import Dispatch, by_expert, contributions, dispatches

TOP_PAIRS, TOP_TOKENS = 10, 5
# A token's mean weight is shrunk as if it had also been seen this many times with none.
_DOUBT = 3
_CONTEXT = 6


@torch.no_grad()
def trace(
    subject: Subject, item: object, text: TextPreprocessing, sizes: dict[int, np.ndarray] | None = None
) -> Route:
    """Where one text goes. Each layer's contribution (E,) from each expert is added to any `sizes`."""
    route = Route(text.pieces(item))

    def receive(layer: int, dispatch: Dispatch) -> None:
        weights, order = dispatch.weights.float().sort(dim=1, descending=True)
        route.experts[layer] = dispatch.experts.gather(1, order).numpy(force=True).astype(np.int16)
        route.weights[layer] = weights.numpy(force=True)
        if sizes is not None:
            mixture = subject.mixtures[layer]
            added = by_expert(contributions(mixture, dispatch), dispatch.experts, mixture.count)
            sizes[layer] = sizes.get(layer, 0) + added.numpy(force=True)

    with dispatches(subject.mixtures, receive):
        subject.blocks(subject.placed(text.collate([text.prepare(item)])))
    return route


def _characteristic(routes: Sequence[Route], layer: int, count: int) -> Iterable[tuple[object, ...]]:
    """The tokens that give each expert the largest share of their weight, each where it gave the most."""
    places = [(route, at) for route in routes for at in range(len(route.tokens))]
    kinds, names = pd.factorize(np.array([route.tokens[at] for route, at in places], object))
    experts, weights = (
        np.concatenate([getattr(route, part)[layer] for route in routes]) for part in ("experts", "weights")
    )
    shares = np.zeros((len(places), count), np.float32)
    np.put_along_axis(shares, experts.astype(int), weights / (weights.sum(1, keepdims=True) + 1e-30), 1)
    sums, uses = pd.DataFrame(shares).groupby(kinds).sum().to_numpy(), np.bincount(kinds)
    scores = sums * ((names != "") / (uses + _DOUBT))[:, None]
    for (_, expert), kind in np.ndenumerate(np.argsort(-scores, axis=0, kind="stable")[:TOP_TOKENS]):
        if scores[kind, expert]:
            route, at = places[int((shares[:, expert] * (kinds == kind)).argmax())]
            before, after = route.tokens[max(0, at - _CONTEXT) : at], route.tokens[at + 1 : at + 1 + _CONTEXT]
            yield (
                layer,
                expert,
                names[kind],
                uses[kind],
                sums[kind, expert] / uses[kind],
                "".join(before),
                "".join(after),
            )


def expert_tables(
    subject: Subject, seen: Observation, routes: Sequence[Route], sizes: dict[int, np.ndarray]
) -> Tables:
    """For one data set. `routes` and `sizes` are from a sample of it, if there was one."""
    experts, layers, pairs, tokens = [], [], [], list[tuple[object, ...]]()
    for layer, mixture in subject.mixtures.items():
        means, (count, chosen) = seen.routes.tally.means(layer), (mixture.count, mixture.chosen)
        use = means["together"].diagonal()  # the share of the tokens that each expert sees
        share = use / use.sum()
        experts.append(
            pd.DataFrame({"layer": layer, "expert": range(count), "share": share})
            .assign(tokens=(use * seen.tokens).round().astype(int))
            .assign(contribution=sizes[layer] / sizes[layer].sum() if sizes else np.nan)
        )
        layers.append(
            {
                "layer": layer,
                "balance": stats.entropy(share, base=max(count, 2)),
                "busiest": share.max() * count,
                "unused": int((share == 0).sum()),
                "shared": float(means["shared"]),
                "shared_by_chance": 1 - math.comb(count - chosen, chosen) / math.comb(count, chosen),
                "overlap": float(means["overlap"]) / chosen,
                "overlap_by_chance": use @ share,
            }
        )
        # With k of E chosen at random, two experts meet a little less often than their shares multiply to.
        expected = np.outer(use, use) * (chosen - 1) * count / (chosen * max(count - 1, 1))
        excess = np.triu(means["together"] - expected, 1)
        for a, b in zip(*np.unravel_index(np.argsort(-excess, None)[:TOP_PAIRS], excess.shape), strict=True):
            if excess[a, b] > 0:
                pairs.append((layer, a, b, means["together"][a, b], means["together"][a, b] / expected[a, b]))
        tokens += _characteristic(routes, layer, count) if routes else []
    columns = ["layer", "expert", "token", "uses", "weight", "before", "after"]
    return {
        "experts": pd.concat(experts, ignore_index=True),
        "routing": pd.DataFrame(layers),
        "expert_pairs": pd.DataFrame(pairs, columns=["layer", "expert", "other", "together", "lift"]),
        "expert_tokens": pd.DataFrame(tokens, columns=columns).sort_values(columns[:2], kind="stable"),
    }


def difference_tables(layers: Sequence[int], observations: Sequence[Observation], seed: int) -> Tables:
    pairs = [*combinations(range(len(observations)), 2)]
    documents = [seen.routes.by_document() for seen in observations]
    uses = [
        np.array([seen.routes.tally.means(layer)["together"].diagonal() for layer in layers])
        for seen in observations
    ]
    chances = differences.corrected_p([(documents[a], documents[b]) for a, b in pairs], seed) if pairs else ()
    by_layer, by_expert = [], []
    for (a, b), p in zip(pairs, chances, strict=True):
        names = observations[a].dataset.name, observations[b].dataset.name
        terms = differences.divergence_terms(uses[a], uses[b])
        gaps = (uses[a] - uses[b]) / uses[a].sum(1, keepdims=True)
        low, high = differences.share_intervals(documents[a], documents[b], seed)
        by_layer += [(*names, layer, terms[at].sum(), p[at]) for at, layer in enumerate(layers)]
        by_expert += [
            (*names, layers[at[0]], at[1], term, gaps[at], low[at], high[at])
            for at, term in np.ndenumerate(terms)
        ]
    return {
        "differences": pd.DataFrame(by_layer, columns=["a", "b", "layer", "divergence", "p"]),
        "expert_differences": pd.DataFrame(
            by_expert, columns=["a", "b", "layer", "expert", "divergence", "difference", "low", "high"]
        ),
    }
