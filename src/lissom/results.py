"""Plain result types. Scores are in points, from 0 to 100; times are milliseconds an input."""

import os
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from lissom.errors import some

Task = Literal["classes", "multi-label", "regression", "embedding", "tokens", "entities"]
Measure = Literal[
    "accuracy",
    "neighbour accuracy",
    "agreement",
    "equal label sets",
    "correlation",
    "cosine",
    "recall",
    "neighbours kept",
    "nDCG@10",
    "ranking kept",
    "same first result",
    "entity F1",
    "same entities",
]


@dataclass(frozen=True)
class Estimate:
    """A value with its 95% interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class ClassScore:
    """How many inputs of one class each model got right. Without labels, the original is right."""

    name: str
    inputs: int
    original: int
    slimmed: int


@dataclass(frozen=True)
class Quality:
    """A model against the original, on the same inputs."""

    measure: Measure
    inputs: int
    original: float
    score: float
    loss: Estimate
    agreement: Estimate  # by `agreement_measure`, which needs no labels
    agreement_measure: Measure
    classes: list[ClassScore]
    # Of an embedder: the original's ten nearest vectors that a new query finds; and its neighbours kept.
    recall: Estimate | None = None
    neighbours: Estimate | None = None
    # From the final check of `slim`. With that percent of `confidence`, the true loss is within `bound`.
    bound: float | None = None
    confidence: float | None = None
    groups: int | None = None  # the independent inputs, where near-duplicates count as one
    unlabelled_bound: float | None = None  # by labels, the same bound on the measure that needs none

    @property
    def heading(self) -> str:
        return self.measure if self.measure == "nDCG@10" else self.measure[0].upper() + self.measure[1:]

    @property
    def by_labels(self) -> bool:
        return self.measure in ("accuracy", "neighbour accuracy", "nDCG@10", "entity F1")


@dataclass(frozen=True)
class Timing:
    """The median time or, for an adaptive model, the mean; and the quartiles."""

    runtime: str
    ms: float
    low: float
    high: float


@dataclass(frozen=True)
class Latency:
    """Milliseconds for a whole batch."""

    mean: float
    p95: float


@dataclass(frozen=True)
class Effort:
    """One setting of the dial, on the inputs of the final check."""

    effort: float
    escalated: float  # percent of the inputs
    score: float


@dataclass(frozen=True)
class Adaptation:
    """What the inputs of the final check decided."""

    compute: float | None  # the mean share of the original's multiply-adds, if it is an encoder
    escalated: float | None  # percent
    efforts: list[Effort]


@dataclass(frozen=True)
class StageShare:
    """One stage, on the inputs of the final check. Shares are in percent."""

    description: str
    parameters: int
    reached: float
    answered: float
    time: float


@dataclass(frozen=True)
class Speed:
    """Three models timed in turns, in one run."""

    batch_size: int
    threads: int
    machine: str
    original: Timing
    original_on_runtime: Timing
    slimmed: Timing
    over_pytorch: float
    over_same_runtime: float
    latency: Latency
    exported: Timing | None = None  # as one graph on ONNX Runtime


@dataclass(frozen=True)
class Attempt:
    """A model that the search made, scored on the search split."""

    description: str
    ms: float
    score: float
    agreement: float
    divergence: float
    budget_used: float | None  # the share of the quality budget that it is expected to use, with a margin
    role: Literal["chosen", "failed the final check", "tried"] = "tried"


@dataclass(frozen=True)
class Gain:
    """Time and agreement on the search split, once this lever joins those before it."""

    lever: str
    ms: float
    agreement: float | None


@dataclass(frozen=True)
class LayerUse:
    """What is left of a layer: each pair is (now, originally)."""

    heads: tuple[int, int]
    neurons: tuple[int, int]
    tokens: tuple[int, int]
    int8: list[str]


@dataclass(frozen=True)
class Change:
    """An input of the final check whose answer changed; or, for outputs that always do, changed most."""

    name: str
    label: str | None
    original: str
    slimmed: str


@dataclass(frozen=True)
class DataUse:
    train: int
    search: int
    check: int
    found: int
    duplicates: int
    truncated: int
    unreadable: dict[str, str]

    def notes(self, preprocessing: object) -> list[str]:
        notes = []
        if self.unreadable:
            notes.append(f"Left out {len(self.unreadable)} that could not be read.")
            notes.append(f"Could not be read: {some(self.unreadable, 3)}.")
        if self.duplicates:
            notes.append(f"Left out {self.duplicates} exact duplicate(s).")
        if self.truncated:
            notes.append(f"{self.truncated} input(s) were truncated: the model reads {preprocessing}.")
        return notes


@dataclass(frozen=True)
class TraceEntry:
    """One thing that a search did: when, for how many seconds, and what it expected beside what it found."""

    activity: str
    model: str
    start: float
    seconds: float
    predicted: dict[str, float]
    measured: dict[str, float]


def public_name(name: str, revision: str | None) -> str:
    """A model's name on the Hub. Any other name may be a path on the user's machine."""
    return name if revision and not os.path.lexists(os.path.expanduser(name)) else "a local model"  # noqa: PTH111


@dataclass(frozen=True, kw_only=True)
class Summary:
    """What every run that makes a model reports. `summary.json` holds it `without_examples`."""

    model: str
    revision: str | None
    quality: Quality | Perplexity
    preprocessing: str
    data: DataUse
    notes: list[str]
    options: dict[str, Any]
    seconds: float

    @property
    def _data_classes(self) -> Collection[str]:
        """Classes that the user's data names, and not the model: an embedder's."""
        own = self.quality
        return (
            [row.name for row in own.classes]
            if isinstance(own, Quality) and "neighbour" in own.measure
            else []
        )

    def without_examples(self) -> Self:
        """With none of the user's inputs, their names or labels, and no path."""
        quality, private = self.quality, [repr(name) for name in (*self.data.unreadable, *self._data_classes)]
        if isinstance(quality, Quality) and self._data_classes:
            rows = [replace(row, name=f"#{place}") for place, row in enumerate(quality.classes)]
            quality = replace(quality, classes=rows)
        return replace(
            self,
            model=public_name(self.model, self.revision),
            quality=quality,
            data=replace(
                self.data, unreadable={f"#{place}": "" for place in range(len(self.data.unreadable))}
            ),
            notes=[note for note in self.notes if not any(name in note for name in private)],
        )


@dataclass(frozen=True, kw_only=True)
class EncoderSummary(Summary):
    """Of `slim`, for a classifier or an embedder."""

    quality: Quality
    task: Task
    text: bool
    goal: str
    verdict: str
    limits: list[str]  # what held the speed back, and what more would probably buy
    description: str
    speed: Speed
    stages: list[StageShare]
    students: list[str]  # the pretrained models that it holds, each with its licence
    unfamiliar: float | None  # the percent of the final check that counted as unlike the data
    altered: bool  # whether the budget was also checked on altered copies, since the original knew the data
    parameters: tuple[int, int]
    unchecked_classes: list[str]
    levers_not_applicable: dict[str, str]  # what each needs
    layers: list[LayerUse]
    gains: list[Gain]
    attempts: list[Attempt]
    changes: list[Change]
    adaptation: Adaptation | None
    trace: list[TraceEntry]

    @property
    def _data_classes(self) -> Collection[str]:
        return [*super()._data_classes, *self.unchecked_classes] if self.task == "embedding" else []

    def without_examples(self) -> Self:
        public = replace(super().without_examples(), changes=[Change("", None, "", "")] * len(self.changes))
        if self.task == "embedding":
            return replace(public, unchecked_classes=[], options=self.options | {"protect": []})
        return public


@dataclass(frozen=True)
class Perplexity:
    """A language model against the original, on the same texts."""

    inputs: int
    tokens: int
    original: float
    score: float
    loss: Estimate  # the rise in perplexity, in percent
    divergence: float  # KL, in nats a token
    measure: str = "perplexity"
    bound: float | None = None  # on the true rise, with this confidence
    confidence: float | None = None


@dataclass(frozen=True)
class Throughput:
    """Of a language model, for a whole batch."""

    prompt_tokens_a_second: float
    generated_tokens_a_second: float
    seconds: float  # for both
    weight_bytes: int


@dataclass(frozen=True)
class LanguageSpeed:
    batch_size: int
    threads: int
    machine: str
    runtime: str
    original: Throughput
    slimmed: Throughput
    over_pytorch: float


@dataclass(frozen=True)
class Generation:
    prompt: str
    original: str
    slimmed: str


@dataclass(frozen=True)
class LanguageAttempt:
    """Scored on the search split. Rises in perplexity are in percent."""

    description: str
    size: float
    rise_when_cut: float
    rise: float
    steps: int
    role: Literal["chosen", "failed the final check", "tried"] = "tried"


@dataclass(frozen=True, kw_only=True)
class LanguageSummary(Summary):
    """Of `slim`, for a language model."""

    quality: Perplexity
    goal: str
    verdict: str
    description: str
    speed: LanguageSpeed
    parameters: tuple[int, int]
    attempts: list[LanguageAttempt]
    generations: list[Generation]
    plan: dict[str, Any]
    kept: dict[str, list[int]]  # original indices, by such names as "layers" and "3.experts"
    provenance: dict[str, Any]
    trace: list[TraceEntry]

    def without_examples(self) -> Self:
        return replace(super().without_examples(), generations=[])


@dataclass(frozen=True)
class Epoch:
    """Losses are means: over the epoch's steps, and on inputs that are held out to choose the best epoch."""

    number: int
    loss: float
    held_out_loss: float
    measure: str
    score: float
    seconds: float


@dataclass(frozen=True)
class Contender:
    """The teacher or the student."""

    name: str
    revision: str | None
    score: float
    parameters: int
    weight_bytes: int
    runtime: str
    latency_ms: float  # for one input alone
    inputs_a_second: float  # in batches


@dataclass(frozen=True, kw_only=True)
class DistillSummary(Summary):
    """Of `distill`. Its `model` is the student."""

    teacher: Contender
    student: Contender
    student_in_pytorch: Contender
    epochs: list[Epoch]
    best_epoch: int
    machine: str

    def without_examples(self) -> Self:
        teacher, student, in_pytorch = (
            replace(one, name=public_name(one.name, one.revision))
            for one in (self.teacher, self.student, self.student_in_pytorch)
        )
        return replace(
            super().without_examples(), teacher=teacher, student=student, student_in_pytorch=in_pytorch
        )
