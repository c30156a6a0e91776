"""A model on its runtime, ready to answer."""

import threading
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict, cast

import cloudpickle
import numpy as np

from lissom.data.batch import Batch, batch_size, like
from lissom.data.images import ImagePreprocessing
from lissom.data.labels import Classes
from lissom.data.pair_template import Pair
from lissom.data.pool import Preprocessing, windows
from lissom.data.sources import Example, source_for
from lissom.data.texts import TextPreprocessing
from lissom.errors import DataError, ModelError, OptionError, UnreadableError
from lissom.metrics.probabilities import sigmoid
from lissom.models.interface import Interface
from lissom.results import Task
from lissom.runtime import forks, limits
from lissom.runtime.backends import Runner, Runtime, run_all
from lissom.runtime.cascade import Cascade, Routed
from lissom.runtime.entities import Entity, Found, find
from lissom.runtime.guarded import Lazy
from lissom.runtime.saved import SavedModel
from lissom.runtime.workload import Workload
from lissom.spec import EncoderSpec

if TYPE_CHECKING:
    from torch import nn

    from lissom.runtime.stage_use import Decided

# The batches of photos that a cascade reads before it answers, so that those passed on fill batches too.
_GATHERED = 8
_PROMPTS_KEPT = 3
_counting = threading.Lock()


class Answer(NamedTuple):
    output: np.ndarray
    truncated: bool
    unfamiliar: bool


class Ranked(TypedDict):
    index: int
    score: float


def _unreadable(example: Example, error: UnreadableError) -> DataError:
    return DataError(f"cannot read {example.name[:200]}: {error}; mend it or leave it out")


class ServedModel:
    """A model on its runtime, with its preprocessing and labels."""

    def __init__(
        self,
        source: Interface,
        runner: Runner,
        runtime: Runtime,
        workload: Workload,
        later_engines: tuple[Runtime, ...] = (),  # of the stages after the first
    ) -> None:
        self.source, self.runner, self.engine, self.workload = source, runner, runtime, workload
        self.later_engines = later_engines
        # Of all that this object has answered.
        self.counts = Counter(inputs=0, escalated=0, unfamiliar=0)
        self._by_prompt: dict[str, Preprocessing] = {}

    def __getstate__(self) -> bytes:
        # An anatomy holds local functions, which pickle itself refuses.
        return cloudpickle.dumps(vars(self))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(cloudpickle.loads(state))

    @property
    def is_adaptive(self) -> bool:
        """Whether some inputs take longer than others of their size."""
        return self.source.is_adaptive

    @property
    def labels(self) -> list[str]:
        """The name of each output. An embedder has none."""
        return list(self.classes.names)

    @property
    def classes(self) -> Classes:
        return self.source.classes

    @property
    def preprocessing(self) -> Preprocessing:
        return self.source.preprocessing

    @property
    def runtime(self) -> str:
        """Such as "OpenVINO int8+bf16". Each stage has its own."""
        int8 = dict.fromkeys((self.engine, *self.later_engines), False)
        for engine, own in zip((self.engine, *self.later_engines), self.source.int8_stages, strict=False):
            int8[engine] |= own
        return ", ".join(engine.title(own) for engine, own in int8.items())

    @property
    def is_int8(self) -> bool:
        return any(self.source.int8_stages)

    @property
    def is_text(self) -> bool:
        return self.source.is_text

    @property
    def task(self) -> Task:
        return self.source.task

    @property
    def output_shape(self) -> tuple[int, ...]:
        """For one input."""
        return self.source.signature.shape

    @cached_property
    def uncut(self) -> EncoderSpec:
        """What a slimmed model's compute is counted against."""
        if not (isinstance(self.source, SavedModel) and (spec := self.source.uncut or self.source.spec)):
            raise ModelError(
                f"{self.source.name} has no layers to report on; give an encoder that lissom slimmed"
            )
        return spec

    @cached_property
    def stage_modules(self) -> list[nn.Module | None]:
        """Of a slimmed model, each in float; and None for any original that is not yet read."""
        from lissom.runtime.graph import in_float

        return [*(in_float(stage.module) for stage in cast(SavedModel, self.source).usual_stages), None]

    @cached_property
    def cascade(self) -> Cascade:
        """Its stages, if only one."""
        return (
            self.runner if isinstance(self.runner, Cascade) else Cascade(self.source.signature, [self.runner])
        )

    def preload(self) -> None:
        """Starts the stage for unfamiliar inputs now, so that the first of them does not wait for it."""
        if isinstance(last := self.cascade.runners[-1], Lazy):
            last.started()

    def _counted(self, routed: Routed) -> Routed:
        with forks.postponed(), _counting:
            self.counts["inputs"] += len(routed.stages)
            self.counts["escalated"] += int(np.count_nonzero(routed.stages))
            self.counts["unfamiliar"] += int(np.count_nonzero(routed.unfamiliar))
        return routed

    def decide(self, batch: Batch) -> Decided:
        from lissom.runtime.stage_use import Decided, passages

        routed, original = self.cascade.routed(batch), self.uncut
        used = passages(self.stage_modules, original, batch, routed.reached)
        return Decided(outputs := routed.outputs.cpu(), like(routed.stages, outputs), used)

    def examples_of(self, inputs: object, labels: bool = False) -> list[Example]:
        """For a model of text, a string is a text."""
        one_text = isinstance(inputs, str) and self.is_text
        return source_for(
            self.preprocessing, task=self.task, classes=self.classes, whole=not labels, answers=True
        ).read([inputs] if one_text else inputs)

    def __repr__(self) -> str:
        return f"<lissom model {self.source.name!r}: {self.task}, on {self.runtime}>"

    def __call__(self, *tensors: Any, **named: Any) -> Any:
        """The original model's tensors -> logits or embeddings (B, ...), on the device that they came from.

        They are `pixel_values` (B, C, height, width), or `input_ids`, `attention_mask` and any
        `token_type_ids` (B, L). NumPy's arrays give an array.
        """
        try:
            batch = self.preprocessing.arguments(*tensors, **named)
        except TypeError as error:
            wanted = "input_ids and attention_mask" if self.is_text else "pixel_values"
            raise DataError(
                f"the model takes the tensors {wanted} ({error}); predict() takes raw inputs"
            ) from error
        given = tensors[0] if tensors else named.get("input_ids", named.get("pixel_values"))
        if not batch_size(batch):
            return like(
                np.empty((0, *[0] * (self.task == "entities"), *self.output_shape), np.float32), given
            )
        return like(self._counted(self.cascade.routed(batch)).outputs, given)

    def predict(self, inputs: object, *, prompt: str | None = None) -> np.ndarray:
        """Paths, PIL images, strings, pairs or any other DATA -> outputs (N, ...), in the order given.

        For a model of text, a string is a text; give a file as a `Path`. A `prompt` is for this call alone.
        """
        if self.task == "entities":
            raise ModelError(f"{self.source.name} gives a class for each token; use entities()")
        preprocessing = self._prompted(prompt)
        if isinstance(inputs, list | tuple) and not inputs:
            return np.empty((0, *self.output_shape), np.float32)
        examples = self.examples_of(inputs)
        outputs, truncated = np.empty((len(examples), *self.output_shape), np.float32), 0
        for row, answer in enumerate(self.answer(examples, preprocessing)):
            if isinstance(answer, UnreadableError):
                raise _unreadable(examples[row], answer) from answer
            outputs[row] = answer.output
            truncated += answer.truncated
        if truncated:
            warnings.warn(
                f"{truncated} input(s) were truncated: the model reads {preprocessing}", stacklevel=2
            )
        return self.activated(outputs)

    def activated(self, outputs: np.ndarray) -> np.ndarray:
        """Through a cross-encoder's activation."""
        return sigmoid(outputs) if self.source.sigmoid else outputs

    def _prompted(self, prompt: str | None) -> Preprocessing:
        if prompt is None:
            return self.preprocessing
        if prompt not in self._by_prompt:
            # Each holds a tokenizer, which is slow to make.
            self._by_prompt = dict([*self._by_prompt.items()][-_PROMPTS_KEPT:]) | {
                prompt: self.source.prompted(prompt)
            }
        return self._by_prompt.get(prompt) or self.source.prompted(prompt)

    def rank(self, query: str, documents: Iterable[str], top_k: int | None = None) -> list[Ranked]:
        """A reranker's `index` and `score` for the `documents`, or their best `top_k`, best first."""
        if (self.task, self.output_shape) != ("regression", (1,)) or not self.is_text:
            raise ModelError(f"{self.source.name} does not give one score for a pair of texts; use predict()")
        if top_k is not None and top_k < 0:
            raise OptionError("top_k must not be negative")
        pairs = [Pair(query, document) for document in documents]
        if isinstance(documents, str) or not all(isinstance(text, str) for pair in pairs for text in pair):
            raise DataError("give the query as a string, and the documents as a list of strings")
        scores = self.predict(pairs)[:, 0]
        return [
            Ranked(index=int(row), score=float(scores[row]))
            for row in np.argsort(-scores, kind="stable")[:top_k]
        ]

    def entities(self, texts: object) -> list[list[Entity]]:
        """For each text, a token classifier's entities: `start` and `end` in characters, `label` and `score`.

        `texts` are as for `predict`. A long one is read in overlapping windows.
        """
        if self.task != "entities":
            raise ModelError(f"{self.source.name} is not a token classifier; use predict()")
        examples, each = [] if isinstance(texts, list | tuple) and not texts else self.examples_of(texts), []
        for example, found in zip(examples, self.find_entities(examples), strict=True):
            if isinstance(found, UnreadableError):
                raise _unreadable(example, found) from found
            each.append(found.entities)
        return each

    def find_entities(self, examples: Iterable[Example]) -> Iterator[Found | UnreadableError]:
        return find(examples, cast(TextPreprocessing, self.preprocessing), self.labels, self.answer)

    def answer(
        self, examples: Iterable[Example], preprocessing: Preprocessing | None = None
    ) -> Iterator[Answer | UnreadableError]:
        """For each example in turn, the model's answer or why it could not be read."""
        preprocessing, workload = preprocessing or self.preprocessing, self.workload
        size = workload.batch_size
        if isinstance(preprocessing, ImagePreprocessing):
            # No more photos are held in memory than one call takes.
            size = min(size, limits.most_rows((preprocessing.channels, *preprocessing.size), False, workload))
        gathered = _GATHERED if self.source.is_cascade and preprocessing.chunk == 1 else 1

        def run(items: list[np.ndarray], runner: Runner, rows: np.ndarray) -> np.ndarray:
            parts = (rows[start : start + size] for start in range(0, len(rows), size))
            return run_all(runner, (preprocessing.arrays([items[row] for row in part]) for part in parts))

        for window, batches in windows(examples, preprocessing, size * gathered, workload.threads):
            places = {row: place for place, row in enumerate(row for rows in batches for row in rows)}
            if items := [window[row] for row in places]:
                lengths = np.minimum([*map(len, items)], getattr(preprocessing, "max_length", 0))
                routed = self._counted(self.cascade.route(lengths, partial(run, items)))
                outputs = routed.outputs
            for row, item in window.items():
                if (place := places.get(row)) is None:
                    yield item
                else:
                    yield Answer(
                        outputs[place], preprocessing.truncates(item), bool(routed.unfamiliar[place])
                    )
