"""The tables about heads."""

from collections.abc import Callable, Iterable, Mapping

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lissom.data.batch import Batch, concatenated
from lissom.data.sources import Example
from lissom.data.texts import TextPreprocessing
from lissom.inspection.dataset import Observation
from lissom.inspection.records import MEANINGS, Tables
from lissom.inspection.subject import Subject
from lissom.metrics.language import NextToken
from lissom.metrics.metric import Divergence
from lissom.metrics.tasks import metric_of
from lissom.models.importance import ablations, measure_usage

Scores = dict[int, dict[str, np.ndarray]]  # by layer and name, a value for each head

# A head has the first of these roles whose score it reaches: the rarer and more telling come first.
ROLES = {
    "induction": 0.3,
    "duplicate_token": 0.3,
    "previous_token": 0.4,
    "self": 0.4,
    "sink": 0.5,
    "local": 0.5,
    "broad": 0.4,
}
TOP_HEADS = 3
SAMPLE_TOKENS = 128
# One random probe says little, so a small sample is probed several times.
_FEWEST_PROBES = 16
_COLUMNS = ["dataset", "layer", "head", "entropy", "focus", "variance", "importance", "role"]
_COLUMNS += ["previous_token", "duplicate_token", "induction"]


def sample_batches(subject: Subject, examples: Iterable[Example]) -> list[Batch]:
    """One input in each, so that neither padding nor the batch size touches the random probes."""
    preprocessing = subject.preprocessing
    if isinstance(preprocessing, TextPreprocessing):
        preprocessing = preprocessing.overridden(max_length=min(SAMPLE_TOKENS, preprocessing.max_length))
    return [subject.placed(preprocessing.collate([preprocessing.prepare(one.fetch())])) for one in examples]


@torch.no_grad()
def metric_for(subject: Subject, batches: list[Batch]) -> Divergence:
    if subject.spec is None:
        return NextToken()
    task = subject.spec.head.task
    # Only named outputs are judged on a scale of their own.
    outputs = concatenated(
        [subject.outputs(batch).cpu() for batch in batches[: None if subject.spec.named_outputs else 1]]
    )
    return metric_of(task, outputs, np.full(len(outputs), -1), ())


def estimate_importance(subject: Subject, metric: Divergence, batches: list[Batch], seed: int) -> Scores:
    generator = torch.Generator().manual_seed(seed)

    def fisher_sample(batch: Batch) -> Tensor:
        return metric.fisher_sample(subject.outputs(batch), generator)

    sublayers = {str(layer): heads.sublayer for layer, heads in subject.layers.items()}
    usage = measure_usage(sublayers, fisher_sample, batches * -(-_FEWEST_PROBES // len(batches)), gram=False)
    return {int(layer): {"importance": one.fisher.numpy()} for layer, one in usage.items()}


@torch.no_grad()
def measure_importance(
    subject: Subject, metric: Divergence, batches: list[Batch], announce: Callable[[str], None]
) -> Scores:
    totals = dict.fromkeys(subject.layers, torch.tensor(0.0))
    for number, batch in enumerate(batches, 1):
        announce(f"Removing each head in turn (input {number} of {len(batches)})")
        original = subject.outputs(batch)
        for layer, heads in subject.layers.items():
            totals[layer] = totals[layer] + ablations(
                heads.sublayer, subject.outputs, metric, batch, original
            )
    return {layer: {"ablation": total.numpy() / len(batches)} for layer, total in totals.items()}


def _role(scores: Mapping[str, float]) -> str:
    return next((role for role, least in ROLES.items() if scores.get(role, 0) >= least), "mixed")


def head_tables(subject: Subject, seen: Observation, extra: Iterable[Scores]) -> Tables:
    """For one data set. `extra` is what was measured apart from the pass over it."""
    heads, layers, pairs, drivers = [], [], [], []
    for layer, numbers in ((layer, one.numbers) for layer, one in subject.layers.items()):
        means = seen.heads.means(layer) | {name: x for scores in extra for name, x in scores[layer].items()}
        similarity, artefacts = means.pop("similarity"), means.pop("artefacts", None)
        heads.append(pd.DataFrame({"layer": layer, "head": numbers, **means}))
        others = ~np.eye(len(numbers), dtype=bool)
        layers.append(
            {"layer": layer, "redundancy": similarity[others].mean() if others.any() else np.nan}
            | {
                "top_heads": " ".join(
                    str(numbers[at]) for at in np.argsort(-means["variance"], kind="stable")[:TOP_HEADS]
                )
            }
            | ({} if artefacts is None else {"artefacts": float(artefacts)})
        )
        pairs += [(layer, numbers[a], numbers[b], value) for (a, b), value in np.ndenumerate(similarity)]
        drives, rows = seen.heads.drivers[layer]
        drivers += [
            (layer, numbers[at], rank, row, seen.dataset.examples[row].name, drives[at, rank])
            for (at, rank), row in np.ndenumerate(rows)
        ]
    table, by_layer = pd.concat(heads, ignore_index=True), pd.DataFrame(layers)
    table["role"] = [_role(row) for row in table.to_dict("records")]  # type: ignore[arg-type]
    columns = [*_COLUMNS[1:], *(name for name in MEANINGS if name in table and name not in _COLUMNS)]
    times = by_layer["top_heads"].str.split().explode().astype(int).value_counts()
    times = times.reindex(np.unique(table["head"]), fill_value=0)
    return {
        "heads": table.reindex(columns=columns),
        "layers": by_layer,
        "top_heads": pd.DataFrame({"head": times.index, "times": times.to_numpy()}),
        "similarity": pd.DataFrame(pairs, columns=["layer", "head", "other", "similarity"]),
        "drivers": pd.DataFrame(drivers, columns=["layer", "head", "rank", "row", "input", "drive"]),
    }
