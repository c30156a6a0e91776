"""Choosing an outline for the goal, and making it: cut, distil, score, save."""

import gc
import json
import math
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from lissom.compress.decoder import distillation
from lissom.compress.decoder.corpus import TeacherOutputs, Texts, batches_of, first_tokens
from lissom.compress.decoder.layerwise import LayerwisePruner
from lissom.data.documents import token_count
from lissom.errors import BudgetError, OptionError, first_line
from lissom.metrics.intervals import Z
from lissom.models import language as languages
from lissom.models.families.decoder import Decoder
from lissom.models.language import LanguageModel
from lissom.models.outline import UNITS, Outline, counts_allowed
from lissom.results import Perplexity
from lissom.runtime import folder
from lissom.runtime.workload import Workload, return_free_memory
from lissom.search.clock import Clock
from lissom.search.decoder import space
from lissom.search.decoder.throughput import measure_throughput
from lissom.training.processes import ProcessGroup

DEFAULT_RISE = 10.0
# Shares of the run that one pass of the original may take over each of these.
_TRAIN_SHARE, _SEARCH_SHARE, _CHECK_SHARE, _CALIBRATION_SHARE = 0.08, 0.008, 0.02, 0.02
_MOST_CALIBRATION, _MOST_HELD_OUT, _MOST_REMEMBERED_BYTES = 32_000, 50_000, 1_000_000_000
_MOST_EPOCHS, _TIMED_STEPS = 3, 6
# Of the time left, for each attempt. A size is met at the first, which then has it all.
_STINTS = (0.25, 0.7, 1.0)
# Until it is measured, distillation is expected to leave this share of the harm.
_LASTING = 0.4


@dataclass(frozen=True)
class Aim:
    """The smallest model whose perplexity rises at most `rise` percent; or the best with the others."""

    rise: float | None
    speedup: float | None
    size: float | None

    def __str__(self) -> str:
        if self.rise is not None:
            return f"perplexity at most {self.rise:g}% higher"
        wishes = (self.speedup and f"{self.speedup:g}x as fast", self.size and f"{self.size:.0%} of the size")
        return " and ".join(wish for wish in wishes if wish)


@dataclass(frozen=True)
class Plan:
    """All that the clock decided."""

    outline: Outline
    tokens: tuple[int, int, int, int]  # for training, the search, the final check and calibration
    steps: int  # the length of the learning-rate schedule
    taken: int
    seed: int


def read_plan(path: Path) -> Plan:
    try:
        content = json.loads((path / folder.SUMMARY if path.is_dir() else path).read_bytes())
        return folder.parse(Plan, content.get("plan", content))
    except (OSError, ValueError, AttributeError) as error:
        raise OptionError(
            f"cannot use --plan {path} ({first_line(error)}); give an earlier run's summary.json"
        ) from error


@dataclass(frozen=True)
class Attempt:
    plan: Plan
    place: Path
    size: float
    kept: dict[str, list[int]]
    when_cut: Perplexity
    quality: Perplexity
    speedup: float | None = None


class Search:
    """It holds one model at a time, and reads the original again for each attempt."""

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
        self.language, self.texts, self.workload, self.seed, self.clock = (
            language,
            texts,
            workload,
            seed,
            clock,
        )
        self.attempts: list[Attempt] = []
        self._dtype, self._scratch, self._processes = (
            dtype,
            tempfile.TemporaryDirectory(prefix="lissom-"),
            processes,
        )
        self._uncut: Decoder | None = self.open()
        self.whole, self.parameters = Outline.of(self._uncut), self._uncut.model.num_parameters()

    def open(self) -> Decoder:
        # The model before it has cycles, and must be gone first.
        gc.collect()
        return_free_memory()
        return self.language.open(self._dtype, self.workload.device)

    def take_original(self) -> Decoder:
        decoder, self._uncut = self._uncut or self.open(), None
        return decoder

    def _original(self) -> Decoder:
        self._uncut = self.take_original()
        return self._uncut

    def _teach(self, tokens: tuple[int, int, int, int] | None) -> None:
        """Runs the original once over as much of each split as the time allows, or these `tokens`."""
        decoder, device, texts = self._original(), self.workload.device, self.texts
        first = batches_of(first_tokens(texts.train, 1000), device)
        TeacherOutputs.by(decoder, first)
        started = self.clock.elapsed
        remembered = TeacherOutputs.by(decoder, first).hidden[0]
        self._rate = token_count(first) / (self.clock.elapsed - started)
        affordable = self._rate * self.clock.seconds
        self.tokens = tokens or (
            int(min(_TRAIN_SHARE * affordable, _MOST_REMEMBERED_BYTES // remembered[0].nbytes)),
            int(min(_SEARCH_SHARE * affordable, _MOST_HELD_OUT)),
            int(min(_CHECK_SHARE * affordable, _MOST_HELD_OUT)),
            int(min(_CALIBRATION_SHARE * affordable, _MOST_CALIBRATION)),
        )
        pools = [*map(first_tokens, (texts.train, texts.search, texts.check), self.tokens)]
        self.use = replace(texts.use, train=len(pools[0]), search=len(pools[1]), check=len(pools[2]))
        self.clock.announce(f"Running the original on {sum(map(len, pools)):,} texts")
        self._train, self._search, self.check = (
            TeacherOutputs.by(decoder, batches_of(pool, device)) for pool in pools
        )
        read = sum(token_count(one.batches) for one in (self._train, self._search, self.check))
        self._rate = (read + token_count(first)) / (self.clock.elapsed - started)
        self.clock.announce("Scoring the heads and neurons")
        self._usage = space.fisher_scores(decoder, self._train.first(self.tokens[3] // 8).batches, self.seed)

    def _walk(self, decoder: Decoder, tokens: int) -> tuple[LayerwisePruner, TeacherOutputs]:
        """Also the tokens that test its refits, which are the search's."""
        testing = self._search.first(max(tokens // 6, min(tokens, 1000)))
        return LayerwisePruner(
            decoder, self._usage, self._train.first(tokens).batches, testing.batches, self.clock.announce
        ), testing

    @property
    def _left(self) -> float:
        """Less the time to check and time two models. A generated token costs about twenty that are read."""
        tokens = 4 * token_count(self.check.batches) + 2 * (20 * 200 + 7 * 64 * self.workload.batch_size)
        return self.clock.left - 1.5 * tokens / self._rate - 0.03 * self.clock.seconds

    def replay(self, plan: Plan) -> None:
        decoder, layers = self._original(), plan.outline.layers
        stated = all(getattr(plan.outline, unit) in counts_allowed(decoder, unit) for unit in UNITS)
        if not (stated and layers and layers == tuple(sorted(set(layers) & set(self.whole.layers)))):
            raise OptionError("the --plan does not fit this model; give one that was made for it")
        del decoder
        self._teach(plan.tokens)
        if plan.outline != self.whole:
            self._attempt(plan.outline, replayed=plan)

    def run(self, aim: Aim) -> None:
        """Adds to `attempts` as it goes, so that it can be interrupted at any point."""
        choices = self._menu(aim)
        seconds = self._seconds(self._original()) if aim.speedup else 0
        lasting, elasticity = _LASTING, 0.8
        for stint in _STINTS if aim.size is None or aim.speedup else (1.0,):
            place = _choose(choices, aim, lasting, elasticity)
            if (
                not place
                or (self.attempts and self._left < 1.5 * self._cutting_seconds)
                or any(one.plan.outline == choices.outlines[place] for one in self.attempts)
            ):
                break
            self._attempt(choices.outlines[place], (1 - stint) * self._left, original_seconds=seconds)
            last = self.attempts[-1]
            lasting = max(self.cautious_rise(last), 1e-4) / max(choices.harms[place], 1e-9)
            if speedup := last.speedup:
                elasticity = float(
                    np.clip(math.log(speedup) / -math.log(min(choices.work[place], 0.99)), 0.2, 1.5)
                )

    def _seconds(self, decoder: Decoder) -> float:
        return measure_throughput(decoder, self.texts.search, self.workload.batch_size).seconds

    def _menu(self, aim: Aim) -> space.SearchSpace:
        decoder = self._original()
        # Any order of the layers shows what is out of reach, before the long work.
        _choose(
            space.SearchSpace.priced(decoder, [*self.whole.layers][::-1][: 2 * len(self.whole.layers) // 3]),
            aim,
            1,
            1,
        )
        self._teach(None)
        self.clock.announce("Finding the layers that matter least")
        choices = space.SearchSpace.priced(
            decoder, space.spare_layers(decoder, self._search.first(self.tokens[3] // 40))
        )
        return choices.surveyed(*self._walk(decoder, self.tokens[3] // 8), self.clock.announce)

    def cautious_rise(self, attempt: Attempt) -> float:
        """In nats a token, with a standard error of the search's own estimate added."""
        loss = attempt.quality.loss
        return math.log1p((loss.value + (loss.high - loss.value) / Z) / 100)

    def _affordable_steps(self, decoder: Decoder, spare: float) -> int:
        """Times a few steps, which leave the weights changed. `spare` seconds are not to be used."""
        times: list[float] = []

        def note_time(step: int) -> bool:
            times.append(self.clock.elapsed)
            return self._left < spare

        distillation.distill_decoder(
            decoder, self._train, _TIMED_STEPS, self.seed, note_time, self._processes
        )
        if len(times) < _TIMED_STEPS:
            return 0
        seconds = self._left - spare - 4 * token_count(self._search.batches) / self._rate
        return int(np.clip(seconds / np.median(np.diff(times)), 0, _MOST_EPOCHS * len(self._train.batches)))

    def _attempt(
        self, outline: Outline, spare: float = 0, replayed: Plan | None = None, original_seconds: float = 0
    ) -> None:
        decoder, description, started = self.take_original(), outline.describe(self.whole), self.clock.elapsed
        kept = self._walk(decoder, self.tokens[3])[0].cut(outline)
        self.clock.announce(f"Measuring: {description}")
        quality = when_cut = self._search.perplexity(decoder)
        self._cutting_seconds = self.clock.elapsed - started
        tensors = distillation.trained_tensors(decoder)
        before = [tensor.data for tensor in tensors]

        def undo() -> None:
            for tensor, data in zip(tensors, before, strict=True):
                tensor.data = data

        def stop(step: int) -> bool:
            self.clock.announce(f"Distilling: {description} (step {step + 1} of {count})")
            if step % 8 == 0:
                return_free_memory()
            return step >= replayed.taken if replayed else self._left < 0

        count = replayed.steps if replayed else self._affordable_steps(decoder, spare)
        undo()
        if taken := count and distillation.distill_decoder(
            decoder, self._train, count, self.seed, stop, self._processes
        ):
            quality = self._search.perplexity(decoder)
        if not quality.divergence <= when_cut.divergence:
            undo()
            quality, taken = when_cut, 0
        # Saving casts the model to the precision that it came in, which may be slow here.
        speedup = original_seconds / self._seconds(decoder) if original_seconds else None
        self.clock.announce(f"Saving: {description}")
        place, size = (
            Path(self._scratch.name) / str(len(self.attempts)),
            decoder.model.num_parameters() / self.parameters,
        )
        languages.save(decoder, self.language.tokenizer, place, self.language.dtype)
        self.attempts.append(
            Attempt(
                Plan(outline, self.tokens, count, taken, self.seed),
                place,
                size,
                kept,
                when_cut,
                quality,
                speedup,
            )
        )


def _choose(choices: space.SearchSpace, aim: Aim, lasting: float, elasticity: float) -> int:
    """`lasting` is the share of the harm that distillation leaves; time falls as the work to `elasticity`."""
    if aim.rise is not None:
        fitting = lasting * choices.harms <= 0.95 * math.log1p(aim.rise / 100)
        return int(np.where(fitting, choices.sizes + choices.work, np.inf).argmin())
    speedups = choices.work**-elasticity
    if aim.size and aim.size < choices.sizes.min():
        raise BudgetError(
            f"--size {aim.size:g} is out of reach: the deepest cut leaves {choices.sizes.min():.3f}; "
            "ask for more"
        )
    if aim.speedup and aim.speedup > (most := 1 / choices.work.min()):
        raise BudgetError(
            f"--speedup {aim.speedup:g} is out of reach: the most is about {most:.1f}x; ask for less"
        )
    # Timings drift, so it aims a little past a speed-up.
    wanted = min(1.06 * aim.speedup, speedups.max()) if aim.speedup else 0
    fitting = (choices.sizes <= (aim.size or 1)) & (speedups >= wanted)
    return int(np.where(fitting, choices.harms, np.inf).argmin())
