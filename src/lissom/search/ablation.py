"""Explains a finished model: what each lever bought, what is left of each layer, and what changed."""

from collections.abc import Sequence

from torch import Tensor, nn

from lissom.data.labels import UNLABELLED
from lissom.metrics.entities import Tagger
from lissom.metrics.ranking import Reranker
from lissom.metrics.retrieval import Retriever
from lissom.nn import Encoder
from lissom.results import Change, Gain, LayerUse
from lissom.runtime.graph import is_int8
from lissom.search.candidate import Candidate
from lissom.search.job import Job
from lissom.search.state import SearchState, Strategy

_NAME_LENGTH = 500


def gains(state: SearchState, strategies: Sequence[Strategy], alone: Candidate) -> list[Gain]:
    """One stage's levers added one at a time, each model really run. Empty if the clock does not allow it."""
    evaluator, baseline, last = state.evaluator, state.job.baseline, alone.model
    rows = [
        Gain("Original, PyTorch fp32", baseline.upstream_ms, None),
        Gain(baseline.teacher.runtime.title(), baseline.teacher_ms, None),
    ]

    def add(title: str, candidate: Candidate) -> None:
        rows.append(Gain(title, candidate.ms, candidate.quality.agreement.value))

    if last.is_student:
        add("Student", alone)
        return rows
    seconds = baseline.seconds + len(state.job.search.pool) * baseline.teacher_ms / 1000
    evaluator.runtime = baseline.teacher.runtime
    for title, model in (one for strategy in strategies for one in strategy.ablation(last)):
        if evaluator.seconds_left < 2 * seconds:
            return []
        add(title, evaluator.evaluate(model, activity="Ablation"))
    if is_int8(last.module):
        add("Quantization", alone)
    return rows


def layers(model: nn.Module, original: nn.Module) -> list[LayerUse]:
    if not (isinstance(model, Encoder) and isinstance(original, Encoder)):
        return []
    spec, uncut = model.spec, original.spec
    return [
        LayerUse(
            (now.heads, before.heads),
            (now.neurons, before.neurons),
            (spec.flow[index][1], uncut.flow[index][1]),
            [name.removeprefix(prefix) for name in spec.int8 if name.startswith(prefix)],
        )
        for index, (now, before) in enumerate(zip(spec.layers, uncut.layers, strict=True))
        for prefix in [f"blocks.{index}."]
    ]


def changes(job: Job, outputs: Tensor) -> dict[int, Change]:
    """By row of the final check, for a model with these outputs there."""
    pool = job.check.pool
    # A reranker's labels are grades of relevance, which have no names.
    name = str if isinstance(job.metric, Reranker) else job.classes.names.__getitem__
    unnamed = (pool.labels == UNLABELLED) | isinstance(job.metric, Tagger | Retriever)
    labels = [None if none else name(label) for label, none in zip(pool.labels, unnamed, strict=True)]
    return {
        row: Change(pool.names[row][:_NAME_LENGTH], labels[row], before, now)
        for row, before, now in job.metric.differences(outputs, job.check.outputs)
    }
