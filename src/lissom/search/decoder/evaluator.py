"""The evaluator for language models: it prunes one to an outline, distils it, scores it and saves it."""

import gc
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from lissom.compress.decoder import distillation
from lissom.compress.decoder.corpus import CachedTexts, Texts, batches_of, first_tokens
from lissom.compress.decoder.layerwise import LayerwisePruner
from lissom.data.documents import token_count
from lissom.errors import OptionError
from lissom.models import language as languages
from lissom.models.families.decoder import Decoder
from lissom.models.language import LanguageModel
from lissom.models.outline import UNITS, Outline, counts_allowed
from lissom.results import Perplexity
from lissom.runtime.workload import Workload, return_free_memory
from lissom.search import constants
from lissom.search.decoder import space
from lissom.search.decoder.space import SearchSpace
from lissom.search.decoder.throughput import measure_throughput
from lissom.search.evaluator import Clock, Evaluator
from lissom.training.processes import ProcessGroup
from lissom.training.teacher_cache import MAX_BYTES

_MOST_CALIBRATION, _MOST_HELD_OUT = 32_000, 50_000  # tokens
_MOST_EPOCHS, _TIMED_STEPS = 3, 6
Tokens = tuple[int, int, int, int]  # for training, the search, the final check and calibration


@dataclass(frozen=True)
class DecoderPlan:
    """All that the clock decided."""

    outline: Outline
    tokens: Tokens
    steps: int  # the length of the learning-rate schedule
    taken: int
    seed: int


@dataclass(frozen=True, eq=False)
class DecoderCandidate:
    plan: DecoderPlan
    place: Path  # its checkpoint
    size: float
    kept: dict[str, list[int]]
    when_cut: Perplexity
    quality: Perplexity
    speedup: float | None  # if it was timed


class DecoderEvaluator(Evaluator):
    """It holds one model at a time, and reads the original again for each candidate."""

    def __init__(
        self,
        language: LanguageModel,
        dtype: torch.dtype,
        texts: Texts,
        workload: Workload,
        seed: int,
        clock: Clock,
        processes: ProcessGroup,
    ) -> None:
        super().__init__(clock)
        self.language = language
        self.dtype = dtype
        self.texts = texts
        self.workload = workload
        self.seed = seed
        self.candidates: list[DecoderCandidate] = []
        self._scratch, self._processes = tempfile.TemporaryDirectory(prefix="lissom-"), processes
        self._uncut: Decoder | None = None
        self.whole, self.parameters = Outline.of(self.original()), self.original().model.num_parameters()
        self.pruning_seconds, self._original_seconds = 0.0, 0.0

    def original(self) -> Decoder:
        if self._uncut is None:
            # The model before it has cycles, and must be gone first.
            gc.collect()
            return_free_memory()
            self._uncut = self.language.open(self.dtype, self.workload.device)
        return self._uncut

    def take_original(self) -> Decoder:
        """For the caller to change, or to let go of."""
        decoder, self._uncut = self.original(), None
        return decoder

    def _run_original(self, tokens: Tokens | None) -> None:
        """Once over as much of each split as the time allows, or these `tokens`."""
        decoder, device, texts, clock = self.original(), self.workload.device, self.texts, self._clock
        first = batches_of(first_tokens(texts.train, 1000), device)
        CachedTexts.by(decoder, first)
        started = clock.elapsed
        token_bytes = CachedTexts.by(decoder, first).part(0)[1][0].nbytes
        affordable = token_count(first) / (clock.elapsed - started) * clock.seconds
        limits = MAX_BYTES // token_bytes, _MOST_HELD_OUT, _MOST_HELD_OUT, _MOST_CALIBRATION
        train, search, check, calibration = (
            np.minimum(affordable * np.array(constants.DECODER_DATA_SHARES), limits).astype(int).tolist()
        )
        self.tokens = tokens or (train, search, check, calibration)
        pools = [*map(first_tokens, (texts.train, texts.search, texts.check), self.tokens[:3], strict=True)]
        self.use = replace(texts.use, train=len(pools[0]), search=len(pools[1]), check=len(pools[2]))
        with self.traced(f"Running the original on {sum(map(len, pools)):,} texts") as measured:
            parts = self._train, self._search, self.check = [
                CachedTexts.by(decoder, batches_of(one, device)) for one in pools
            ]
            read = token_count(first) + sum(token_count(one.batches) for one in parts)
            measured["tokens a second"] = self._rate = read / (clock.elapsed - started)
        # To check and time two models. A generated token costs about twenty that are read.
        final = 4 * token_count(self.check.batches) + 2 * (20 * 200 + 7 * 64 * self.workload.batch_size)
        self._reserve = 1.5 * final / self._rate + 0.03 * clock.seconds
        with self.traced("Scoring the heads and neurons"):
            self._usage = space.fisher_scores(
                decoder, self._train.first(self.tokens[3] // 8).batches, self.seed
            )

    def _pruner(self, decoder: Decoder, tokens: int) -> tuple[LayerwisePruner, CachedTexts]:
        """Also the tokens that test its refits, which are the search's."""
        testing, learning = self._search.first(max(tokens // 6, min(tokens, 1000))), self._train.first(tokens)
        return LayerwisePruner(
            decoder, self._usage, learning.batches, testing.batches, self.announce
        ), testing

    def outlines(self) -> SearchSpace:
        """With the last layers as the spare ones, and no divergences: enough to show what is out of reach."""
        return SearchSpace.priced(
            self.original(), [*self.whole.layers][::-1][: 2 * len(self.whole.layers) // 3]
        )

    def search_space(self) -> SearchSpace:
        """Runs the original on the texts, and tries each lever alone."""
        self._run_original(None)
        with self.traced("Finding the layers that matter least"):
            spare = space.spare_layers(self.original(), self._search.first(self.tokens[3] // 40))
        with self.traced("Trying each lever"):
            pruner, testing = self._pruner(self.original(), self.tokens[3] // 8)
            return SearchSpace.priced(self.original(), spare).with_divergences(pruner, testing, self.announce)

    def replay(self, plan: DecoderPlan) -> None:
        layers = plan.outline.layers
        stated = all(getattr(plan.outline, unit) in counts_allowed(self.original(), unit) for unit in UNITS)
        if not (stated and layers and layers == tuple(sorted(set(layers) & set(self.whole.layers)))):
            raise OptionError("the --plan does not fit this model; give one that was made for it")
        self._run_original(plan.tokens)
        if plan.outline != self.whole:
            self.evaluate(plan.outline, replayed=plan)

    def _seconds(self, decoder: Decoder) -> float:
        return measure_throughput([decoder], self.texts.search, self.workload.batch_size)[0].seconds

    def _affordable_steps(self, decoder: Decoder) -> int:
        """Times a few steps, which leave the weights changed."""
        times: list[float] = []

        def note_time(step: int) -> bool:
            times.append(self._clock.elapsed)
            return self.seconds_left < 0

        distillation.distill_decoder(
            decoder, self._train, _TIMED_STEPS, self.seed, note_time, self._processes
        )
        if len(times) < _TIMED_STEPS:
            return 0
        seconds = self.seconds_left - 4 * token_count(self._search.batches) / self._rate
        return int(np.clip(seconds / np.median(np.diff(times)), 0, _MOST_EPOCHS * len(self._train.batches)))

    def evaluate(
        self, outline: Outline, timed: bool = False, replayed: DecoderPlan | None = None, **predicted: float
    ) -> DecoderCandidate:
        """Makes a model of this outline, with as much distillation as the time left allows."""
        if timed and not self._original_seconds:
            self._original_seconds = self._seconds(self.original())
        description, decoder = outline.describe(self.whole), self.take_original()
        with self.traced("Pruning", description, **predicted) as measured:
            kept = self._pruner(decoder, self.tokens[3])[0].cut(outline)
            measured["divergence"] = (when_cut := self._search.perplexity(decoder)).divergence
        self.pruning_seconds = self.trace[-1].seconds
        with self.traced("Distilling", description) as measured:
            quality, steps, taken = self._distill(decoder, description, when_cut, replayed)
            # Before it is saved, which casts it to the precision that it came in.
            speedup = self._original_seconds / self._seconds(decoder) if timed else None
            measured |= {"divergence": quality.divergence, "steps": taken} | (
                {"speedup": speedup} if speedup else {}
            )
        self.announce(f"Saving: {description}")
        place = Path(self._scratch.name) / str(len(self.candidates))
        size = decoder.model.num_parameters() / self.parameters
        languages.save(decoder, self.language.tokenizer, place, self.language.dtype)
        plan = DecoderPlan(outline, self.tokens, steps, taken, self.seed)
        self.candidates.append(DecoderCandidate(plan, place, size, kept, when_cut, quality, speedup))
        return self.candidates[-1]

    def _distill(
        self, decoder: Decoder, description: str, when_cut: Perplexity, replayed: DecoderPlan | None
    ) -> tuple[Perplexity, int, int]:
        """The quality afterwards, and the steps planned and taken. Training that does not help is undone."""
        tensors = distillation.trained_tensors(decoder)
        before = [tensor.data for tensor in tensors]

        def undo() -> None:
            for tensor, data in zip(tensors, before, strict=True):
                tensor.data = data

        def stop(step: int) -> bool:
            self.announce(f"Distilling: {description} (step {step + 1} of {steps})")
            if step % 8 == 0:
                return_free_memory()
            return step >= replayed.taken if replayed else self.seconds_left < 0

        steps = replayed.steps if replayed else self._affordable_steps(decoder)
        undo()
        taken = steps and distillation.distill_decoder(
            decoder, self._train, steps, self.seed, stop, self._processes
        )
        if taken and (quality := self._search.perplexity(decoder)).divergence <= when_cut.divergence:
            return quality, steps, taken
        undo()
        return when_cut, steps, 0
