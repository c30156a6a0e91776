"""A simulated evaluator: time and harm are known functions of a model's shape, and nothing is trained."""

import math
from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import torch
import toys

from lissom.compress.compressor import Compressed, Split, Teacher
from lissom.compress.quantization import Quantize, quantise_for_timing
from lissom.data.pool import Pool
from lissom.metrics.margins import margin
from lissom.metrics.tasks import metric_of
from lissom.nn.work import Use, relative_work
from lissom.runtime.backends import ONNX_RUNTIME
from lissom.runtime.workload import Workload
from lissom.search import certification
from lissom.search.baseline import Baseline
from lissom.search.evaluator import Clock
from lissom.search.final_evaluation import first_passing
from lissom.search.job import Job
from lissom.search.levers import Levers
from lissom.search.request import Request
from lissom.search.search import search
from lissom.search.stage_budget import StageBudget
from lissom.search.stage_evaluator import StageEvaluator
from lissom.search.state import CASCADE, SearchState

INPUTS, CLASSES = 1000, 5  # in each split
UPSTREAM_MS, FLOAT_MS = 20.0, 10.0


@dataclass(frozen=True)
class World:
    """Each lever's number is the variance that it adds to the logits, at its full strength."""

    resolution: float = 300
    tokens: float = 300
    heads: float = 300
    neurons: float = 300
    int8: float = 0.001
    int8_time: float = 0.5
    lasting: float = 0.6  # the share of a cut's variance that distillation leaves
    on_check: float = 1  # how much more harm a cut does in the final check than in the search
    frail_class: float = 1  # how much more the first class suffers
    final_time: float = 1  # how much longer a saved model takes than it did in the search

    def variance(self, spec, original, trained=True):
        def share_cut(count):
            return 1 - sum(map(count, spec.layers)) / sum(map(count, original.layers))

        entering = [before for before, _ in spec.flow]
        cut = self.resolution * (1 - spec.stem.patches / original.stem.patches) ** 2
        cut += self.tokens * (1 - np.mean(entering) / entering[0]) ** 2 * (not spec.stem.window)
        cut += self.heads * share_cut(lambda layer: layer.heads) ** 2
        cut += self.neurons * share_cut(lambda layer: layer.neurons) ** 2
        return cut * (self.lasting if trained else 1), self.int8 * bool(spec.int8)

    def ms(self, spec, original):
        length = torch.tensor([float(spec.flow[0][0])])
        work = float(relative_work(spec, Use.fixed(spec, length), original))
        return FLOAT_MS * (0.03 + work) * (self.int8_time if spec.int8 else 1)


def job_of(family):
    """A real toy encoder, with made-up answers: mostly right, and mostly clear."""
    encoder, generator = toys.encoder(family), torch.Generator().manual_seed(0)
    model = toys.as_model(encoder)
    labels = np.arange(3 * INPUTS) % CLASSES
    logits = 1.3 * torch.randn(len(labels), CLASSES, generator=generator) + 4 * torch.eye(CLASSES)[labels]
    inputs = [*next(iter(toys.inputs_for(encoder, 32).values())).numpy()]
    pool = Pool(
        model.preprocessing, [*range(len(labels))], [inputs[row % 32] for row in range(len(labels))], labels
    )
    whole = Split(pool, logits, labels, np.arange(len(labels)))
    train, steering, check = (whole.subset(rows) for rows in np.arange(len(labels)).reshape(3, -1))
    teacher = Teacher(None, ONNX_RUNTIME, None)
    baseline = Baseline(
        None, UPSTREAM_MS, teacher, FLOAT_MS, 1.7, ONNX_RUNTIME, seconds=10, inputs=len(labels)
    )
    metric = metric_of("classes", logits, labels, model.classes.names)
    workload = Workload.of(device="cpu")
    return Job(
        model,
        model.classes,
        encoder,
        baseline,
        metric,
        workload,
        0,
        train,
        steering,
        check,
        len(labels),
        None,
        "",
    )


class SimulatedEvaluator(StageEvaluator):
    """Its runners are the models themselves."""

    def __init__(self, world, job, budget, minutes):
        self.world, self.now = world, 0.0
        self._noise = torch.randn(3 * INPUTS, CLASSES, generator=torch.Generator().manual_seed(1))
        self._noise[::CLASSES] *= math.sqrt(world.frail_class)
        super().__init__(job, budget, Clock(60 * minutes, lambda: self.now))

    def ms_of(self, model):
        return self.world.ms(model.module.spec, self.job.module.spec)

    def noisy(self, spec, split, trained=True):
        cut, rounding = self.world.variance(spec, self.job.module.spec, trained)
        cut *= self.world.on_check if split.pool.names[0] in self.job.check.pool.names else 1
        return split.outputs + math.sqrt(cut + rounding) * self._noise[split.pool.names]

    def apply(self, parent, *steps):
        for step in steps:
            rounded = isinstance(step, Quantize) and Compressed(
                quantise_for_timing(parent.module), (*parent.steps, step)
            )
            parent = rounded or super().apply(parent, step)
        return parent

    def outputs(self, model, split):
        self.now += len(split.pool) * self.ms_of(model) / 1000
        return self.noisy(model.module.spec, split, any(getattr(step, "taken", 0) for step in model.steps))

    def answers(self, proposal, split):
        """The outputs, and the mean time that they take."""
        outputs, ms = self.outputs(proposal.models[-1], split), self.ms_of(proposal.models[-1])
        for model, threshold in reversed([*zip(proposal.models, proposal.thresholds, strict=False)]):
            unsure = torch.from_numpy(
                margin("classes", (first := self.outputs(model, split)).numpy()) < threshold
            )
            outputs = torch.where(unsure[:, None], outputs, first)
            ms = self.ms_of(model) + 1.7 * float(unsure.float().mean()) * ms
        return outputs, ms

    def check(self, proposal):
        self.now += 8
        outputs, ms = self.answers(proposal, self.job.check)
        quality = self.budget.bounded([(outputs, self.job.check)], proposal.exact)
        size = proposal.parameters / self.job.parameters
        return SimpleNamespace(
            quality=quality, size=size, ms=ms, speedup=UPSTREAM_MS / ms / self.world.final_time, compute=None
        )

    def _train(self, parent, step, stop):
        taken = 0
        while taken < step.steps and not stop(taken):
            self.now, taken = self.now + 16 * (FLOAT_MS + 4 * self.ms_of(parent)) / 1000, taken + 1
        return Compressed(parent.module, (*parent.steps, replace(step, taken=taken)))

    def _start(self, model, runtime):
        self.now += 5
        return model

    def _select(self, model, runtimes):
        return runtimes[0], self._start(model, runtimes[0])

    def _run(self, runner, split):
        return self.outputs(runner, split)

    def _milliseconds(self, runners):
        return [*map(self.ms_of, runners)]


def simulate(world, levers=None, minutes=30, family="timm-vit", **options):
    """The search, certification and the final evaluation."""
    job, request = job_of(family), Request(**options)
    allowed = Levers.of(levers, False, False).for_model(job.original, request)
    budget = StageBudget.of(request, job, CASCADE in allowed.chosen)
    evaluator = SimulatedEvaluator(world, job, budget, minutes)
    state = SearchState(evaluator, allowed.chosen, allowed.named)
    search(state, [strategy(state) for strategy in allowed.strategies])
    choice = certification.choose(state)
    final, check, _ = first_passing(
        choice.proposals, evaluator.check, lambda one: one.describe(job.module), budget, evaluator
    )
    specs = [model.module.spec for model in final.models]
    return SimpleNamespace(
        final=final, specs=specs, check=check, choice=choice, state=state, evaluator=evaluator
    )
