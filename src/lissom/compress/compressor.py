"""Applies the levers to one job's model, and measures what comes of it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from lissom.compress import gating, pruning, quantization
from lissom.compress.distillation import Tutor
from lissom.compress.resolution import Grid, lower_resolution
from lissom.compress.token_reduction import skip_unused, with_layers
from lissom.data import splits
from lissom.data.augment import augment
from lissom.data.batch import Batch
from lissom.data.pool import Pool
from lissom.metrics.guards import MIN_CLASS_INPUTS
from lissom.models.anatomy import of_encoder
from lissom.models.importance import FisherSample, Usage, measure_usage
from lissom.nn import Encoder
from lissom.runtime.backends import Program, Runner, Runtime, run_all
from lissom.runtime.timing import time_in_turns, timing_batches
from lissom.runtime.workload import has_fast_bf16, return_free_memory
from lissom.search.job import Job
from lissom.search.plan import Plan, Round, Shape

_USUAL_WIDTH = 384
_RARE, _MOST_RARE_CLASSES, _VIEWS = 20, 8, 48


@dataclass(frozen=True)
class Draft:
    """A float model, and the rounds that made it from the original."""

    model: Encoder
    rounds: tuple[Round, ...] = ()


class Compressor:
    """Nothing here reads a clock to decide, so the same rounds always give the same model."""

    def __init__(self, job: Job) -> None:
        self.job, self.original = job, Draft(job.encoder)
        strata = job.train.strata
        self._tutor = Tutor(
            job.baseline.teacher,
            job.train.pool,
            splits.balanced_weights(strata),
            self.job.metric,
            job.seed,
            job.processes,
        )
        self._tutor.enlist(job.baseline.program, job.baseline.runtime, job.workload)
        # Every class comes early in this order, so a rare one has its say in what is cut.
        self._sample = job.train.subset(splits.draw(strata, None, job.seed))
        self._usages: WeakKeyDictionary[Encoder, tuple[dict[str, Usage], dict[str, pruning.Ranking]]] = (
            WeakKeyDictionary()
        )
        self._central: dict[tuple[Grid, Grid | None], bool] = {}
        self.step_inputs = self._tutor.batch_size
        # How many inputs do the work of one photo, so that a sample of short texts has as many tokens.
        tokens = np.mean([len(ids) for ids in job.train.pool.inputs]) if job.encoder.spec.is_text else 200
        self.lightness = int(np.clip(200 / tokens, 1, 16))
        # A wider model costs more for each photo, so its samples are smaller.
        mean_width = float(np.mean([layer.width for layer in job.encoder.spec.layers]))
        self.thrift = 1 if job.encoder.spec.is_text else min(1, _USUAL_WIDTH / mean_width)
        self._turns = 12 if job.encoder.spec.is_text else 5
        self._timing_batches = timing_batches(job.search.pool, job.workload, self._turns)

    @cached_property
    def rare_views(self) -> list[tuple[Batch, Tensor]]:
        """For each rare class, many views of its few inputs in the search split, and the original's outputs.

        Three inputs would not show a quarter of a class being lost.
        """
        job, random, found = self.job, np.random.default_rng(self.job.seed), []
        strata, counts = np.unique(job.search.strata, return_counts=True)
        rare = (counts >= MIN_CLASS_INPUTS) & (counts < _RARE) & (counts < counts.max() / 4)
        for stratum in strata[rare][np.argsort(counts[rare])][:_MOST_RARE_CLASSES]:
            rows = np.resize(np.flatnonzero(job.search.strata == stratum), _VIEWS)
            views = augment(job.search.pool.batch(rows), random)
            with torch.no_grad():
                found.append(
                    (views, job.encoder.head(job.baseline.teacher(views).to(job.workload.device)).cpu())
                )
        return found

    def _autocast(self) -> torch.autocast:
        device = self.job.encoder.device
        return torch.autocast(device.type, torch.bfloat16, enabled=has_fast_bf16(device))

    def _probe(self, model: Encoder) -> FisherSample:
        generator = torch.Generator().manual_seed(self.job.seed)

        def probe(batch: Batch) -> Tensor:
            with self._autocast():
                features = model.features(**batch)
            return self.job.metric.probe(model.head(features.float()), generator)

        return probe

    def _batches(self, start: int, count: int) -> Iterator[Batch]:
        pool = self._sample.pool
        return pool.subset(np.arange(start, start + count) % len(pool)).batches(
            8 * self.lightness, self.job.workload.device
        )

    def _share(self, divisor: int, most: int) -> int:
        """A sample size. The training split is as large as the time allows, so this is too."""
        return int(np.clip(len(self._sample.pool) // divisor, 8, max(8, most * self.lightness * self.thrift)))

    def outputs(self, model: Encoder, pool: Pool) -> Tensor:
        """(N, classes), straight from PyTorch, with no export to wait for."""

        def run(batch: Batch) -> Tensor:
            with self._autocast():
                features = model.features(**batch)
            return model.head(features.float())

        with torch.no_grad():
            return run_all(run, pool.batches(16 * self.lightness, self.job.workload.device))

    def divergence(self, model: Encoder) -> float:
        return float(
            self.job.metric.divergence(self.outputs(model, self.job.search.pool), self.job.search.outputs)
        )

    def usage(self, model: Encoder) -> tuple[dict[str, Usage], dict[str, pruning.Ranking]]:
        if model not in self._usages:
            usage = measure_usage(
                of_encoder(model).sublayers, self._probe(model), self._batches(0, self._share(6, 96))
            )
            self._usages[model] = usage, {name: pruning.rank(one) for name, one in usage.items()}
        return self._usages[model]

    def _harm(self, model: Encoder, inputs: int) -> float:
        """Divergence on a few of the training inputs."""
        sample = self._sample.subset(np.arange(min(inputs, len(self._sample.pool))))
        return float(self.job.metric.divergence(self.outputs(model, sample.pool), sample.outputs))

    def lowered(self, model: Encoder, grid: Grid, patch: Grid | None) -> Encoder:
        """A model that was trained at one resolution may need neighbouring positions to stay neighbours."""
        if grid == model.spec.stem.grid or model.spec.stem.window:
            return lower_resolution(model, grid, patch)
        if (grid, patch) not in self._central:
            stretched, central = (
                self._harm(
                    skip_unused(lower_resolution(self.original.model, grid, patch, way)), self._share(6, 48)
                )
                for way in (False, True)
            )
            self._central[grid, patch] = central < stretched
        return lower_resolution(model, grid, patch, self._central[grid, patch])

    def cut(self, model: Encoder, shape: Shape) -> Encoder:
        """`model` in another shape, with its least needed units removed and the rest refitted."""
        before = pruning.widths(model.spec.layers)
        if narrower := {
            name: units for name, units in pruning.widths(shape.layers).items() if units < before[name]
        }:
            usage, rankings = self.usage(model)
            model = pruning.cut(
                model, {name: rankings[name].order[:n].tolist() for name, n in narrower.items()}, usage
            )
        return with_layers(self.lowered(model, shape.grid, shape.patch), shape.layers)

    def advance(
        self,
        draft: Draft,
        shape: Shape,
        steps: int,
        stop: Callable[[int], bool],
        compute: float | None = None,
    ) -> Draft:
        """With `compute`, the model gets gates, and they learn to keep to that."""
        return_free_memory()
        model, lesson = self.cut(draft.model, shape), len(draft.rounds)
        if compute:
            allowance, sample = gating.Allowance(self.job.encoder.spec, compute), self._gate_sample(48)
            with self._autocast():
                model = gating.with_first_thresholds(gating.with_open_gates(model), sample, allowance)
            model, taken = self._tutor.recover(model, steps, lesson, stop, allowance)
            with self._autocast():
                model = gating.without_idle_gates(gating.held_to(model, sample, allowance), sample)
        else:
            model, taken = self._tutor.recover(model, steps, lesson, stop)
        return Draft(model, (*draft.rounds, Round(shape, steps, taken, compute)))

    def _gate_sample(self, most: int) -> list[Batch]:
        return list(self._batches(0, self._share(2, most)))

    def finish(self, draft: Draft, plan: Plan) -> Encoder:
        model = draft.model if plan.rounds else skip_unused(draft.model)
        if plan.compute:
            allowance = gating.Allowance(self.job.encoder.spec, plan.compute)
            with self._autocast():
                model = gating.held_to(model, self._gate_sample(128), allowance)
        return self.quantise(model) if plan.int8 else model

    def quantise(self, model: Encoder) -> Encoder:
        return_free_memory()
        calibration, trial = self._share(3, 192), self._share(20, 24)
        divergence = self._harm(model, trial)
        batches = self._batches(0, calibration), self._batches(calibration, trial)
        # With every gate open, each layer sees all that it ever can.
        plain = model.changed(gates=())
        quantised = quantization.quantise(plain, self._probe(plain), *batches, divergence)
        return model.changed(quantised.state_dict(), int8=quantised.spec.int8)

    def program(self, model: Encoder) -> Program:
        return_free_memory()
        return Program(model, self.job.search.pool.batch([0, 1]))

    def start(self, model: Encoder, runtime: Runtime) -> Runner:
        return self.program(model).start(runtime, self.job.workload)

    def milliseconds(self, *runners: Runner) -> list[float]:
        """Each is timed in turns with the teacher, so that times taken minutes apart can be compared."""
        everyone = dict(enumerate((self.job.baseline.teacher, *runners)))
        anchor, *times = time_in_turns(everyone, self._timing_batches, self._turns).values()
        return [self.job.baseline.teacher_ms * float(np.median(ms / anchor)) for ms in times]

    def mean_milliseconds(self, runner: Runner) -> float:
        """Likewise for an adaptive model, over many inputs."""
        job, batches = self.job, timing_batches(self.job.search.pool, self.job.workload)
        times = time_in_turns(
            {0: job.baseline.teacher, 1: runner}, self._timing_batches, self._turns, {1: batches}
        )
        return job.baseline.teacher_ms * float(times[1].mean() / np.median(times[0]))
