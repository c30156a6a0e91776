"""What the tables say, in plain sentences."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from lissom.inspection.differences import SIGNIFICANCE
from lissom.inspection.records import REPEATED_TOKENS, Finding, Tables

_TEXT_ROLES = {
    "induction": "copies what followed the last occurrence of a token",
    "duplicate_token": "looks back at an earlier use of the same token",
    "previous_token": "reads the token before",
    "self": "mostly reads each token itself",
    "sink": "rests on the first token",
    "local": "reads the nearest tokens",
    "broad": "spreads its attention over the whole text",
}
_IMAGE_ROLES = {
    "self": "mostly reads each patch itself",
    "sink": "sends patches to the class and register tokens",
    "local": "reads the patches around each one",
    "broad": "spreads its attention over all that it can see",
}
_CUES = {"foreground": "the foreground", "edges": "edges", "texture": "texture"}
# A weaker correlation than this is not worth a sentence.
_NOTABLE = 0.2
# With fewer documents a side, no shuffle of them is rare enough to show a difference.
_FEWEST_DOCUMENTS = 8


def _best(table: pd.DataFrame, column: str) -> Any:
    return table.iloc[table[column].argmax()]


def _about_head(row: Any, does: str, statistic: str) -> Finding:
    layer, head = int(row["layer"]), int(row["head"])
    return Finding(f"Layer {layer}, head {head} {does}.", "maps", None, layer, head, statistic)


def _roles(heads: pd.DataFrame, text: bool) -> Iterator[Finding]:
    for role, does in (_TEXT_ROLES if text else _IMAGE_ROLES).items():
        if len(own := heads[heads["role"] == role]):
            best, others = _best(own, role), f"; {len(own)} heads have this role" * (len(own) > 1)
            finding = _about_head(best, f"{does}: score {best[role]:.2f}{others}", role)
            yield (
                replace(finding, dataset=REPEATED_TOKENS)
                if role in ("induction", "duplicate_token")
                else finding
            )


def _importance(heads: pd.DataFrame) -> Iterator[Finding]:
    scores = heads["importance"]
    if len(heads) < 4 or not scores.sum() > 0:
        return
    shares = np.sort(scores) / scores.sum()
    yield _about_head(
        _best(heads, "importance"),
        f"matters most: it has {shares[-1]:.0%} of the importance, and the least needed half of the heads "
        f"have {shares[: len(shares) // 2].sum():.0%} between them",
        "importance",
    )
    ranks = (
        heads.filter(["importance", "variance", "entropy", "ablation"])
        .corr("spearman")["importance"]
        .fillna(0)
    )
    strongest = ranks[["variance", "entropy"]].abs().max()
    wording = "hardly say" if strongest < 0.3 else "say only roughly" if strongest < 0.7 else "largely say"
    yield Finding(
        f"Variance and entropy {wording} which heads matter: their rank correlations with importance are "
        f"{ranks['variance']:.2f} and {ranks['entropy']:.2f}.",
        "importance",
    )
    if "ablation" in ranks:
        yield Finding(
            f"Estimated importance has a rank correlation of {ranks['ablation']:.2f} with really "
            "removing each head.",
            "importance",
        )


def _images(heads: pd.DataFrame, layers: pd.DataFrame) -> Iterator[Finding]:
    for cue, name in _CUES.items():
        if (best := _best(heads, cue))[cue] >= _NOTABLE:
            yield _about_head(best, f"follows {name} most closely: correlation {best[cue]:.2f}", cue)
    if len(reach := heads.groupby("layer")["distance"].mean().dropna()) > 1:
        yield Finding(
            f"Patches read from {reach.iloc[0]:.0f} pixels away in layer {reach.index[0]}, on average, "
            f"and from {reach.iloc[-1]:.0f} in layer {reach.index[-1]}.",
            "heat",
            statistic="distance",
        )
    if (worst := _best(layers, "artefacts"))["artefacts"] < 0.1:
        yield Finding(
            "Patch tokens of unusually high norm are rare or absent.", "heat", statistic="artefact_mass"
        )
        return
    drawn = _best(heads, "artefact_mass")
    yield _about_head(
        drawn,
        f"gives {drawn['artefact_mass']:.0%} of its weight to artefacts: "
        "patch tokens of unusually high norm, "
        f"of which an image has {worst['artefacts']:.1f} in layer {worst['layer']}",
        "artefact_mass",
    )


def _heads(tables: Tables, text: bool) -> Iterator[Finding]:
    heads, similarity = tables["heads"], tables["similarity"].query("head < other")
    yield from _roles(heads, text)
    yield from _importance(heads)
    if not text:
        yield from _images(heads, tables["layers"])
    if len(similarity):
        pair = _best(similarity, "similarity")
        yield Finding(
            f"Heads {pair['head']} and {pair['other']} of layer {pair['layer']} are the most alike: cosine "
            f"{pair['similarity']:.2f}, where the mean pair has {similarity['similarity'].mean():.2f}.",
            "similarity",
            layer=int(pair["layer"]),
        )
    if len(entropy := heads.groupby("layer")["entropy"].mean()) > 1:
        yield Finding(
            f"Entropy is highest in layer {entropy.idxmax()} ({entropy.max():.2f} nats), "
            f"and lowest in layer {entropy.idxmin()} ({entropy.min():.2f}).",
            "depth",
        )


def _experts(tables: Tables) -> Iterator[Finding]:
    experts, routing = tables["experts"], tables["routing"]
    busiest, unused = _best(experts, "share"), int(routing["unused"].sum())
    idle = f"{unused} of the {len(experts)} experts got no token" if unused else "every expert was used"
    yield Finding(
        f"Layer {busiest['layer']}, expert {busiest['expert']} is the busiest, "
        f"with {routing['busiest'].max():.1f} "
        f"times an even share; {idle}.",
        "load",
        layer=int(busiest["layer"]),
    )
    if routing["overlap"].notna().all():
        yield Finding(
            f"A token keeps {routing['overlap'].mean():.0%} of the experts of the one before it, "
            "where chance "
            f"would give {routing['overlap_by_chance'].mean():.0%}.",
            "load",
        )
    if len(pairs := tables["expert_pairs"]):
        pair = _best(pairs.assign(excess=pairs["together"] * (1 - 1 / pairs["lift"])), "excess")
        yield Finding(
            f"Experts {pair['expert']} and {pair['other']} of layer {pair['layer']} fire together on "
            f"{pair['together']:.0%} of the tokens, {pair['lift']:.1f} times as often as by chance.",
            "load",
            layer=int(pair["layer"]),
        )


def _differences(tables: Tables, sizes: dict[str, int]) -> Iterator[Finding]:
    for (a, b), layers in tables["differences"].groupby(["a", "b"], sort=False):
        if not len(differing := layers[layers["p"] <= SIGNIFICANCE]):
            few = min(sizes[str(a)], sizes[str(b)]) < _FEWEST_DOCUMENTS
            wording = "there are too few documents to tell" if few else "what differs may be noise"
            yield Finding(
                f"{a} and {b} are not routed measurably differently in any layer: {wording}.", "differences"
            )
            continue
        most, experts = _best(differing, "divergence"), tables["expert_differences"]
        carrier = _best(
            experts[(experts["a"] == a) & (experts["b"] == b) & (experts["layer"] == most["layer"])],
            "divergence",
        )
        yield Finding(
            f"{a} and {b} are routed differently in {len(differing)} of {len(layers)} layers, most in layer "
            f"{most['layer']} ({most['divergence']:.2g} bits, "
            f"p = {most['p']:.2g}), where expert {carrier['expert']} "
            f"is used more by {a if carrier['difference'] > 0 else b}.",
            "differences",
            layer=int(most["layer"]),
        )


def findings(tables: Tables, sizes: dict[str, int], text: bool) -> list[Finding]:
    """`sizes` has the inputs of each data set, by its name."""
    found = [*_differences(tables, sizes)] if "differences" in tables else []
    for name in sizes:
        own = {
            title: table[table["dataset"] == name] for title, table in tables.items() if "dataset" in table
        }
        about = [*(_experts(own) if "experts" in own else ()), *(_heads(own, text) if "heads" in own else ())]
        found += [finding if finding.dataset else replace(finding, dataset=name) for finding in about]
    return list(dict.fromkeys(found))
