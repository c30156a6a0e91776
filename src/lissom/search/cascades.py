"""The search over escalation: a scout that is too cheap to trust alone, and the lead at which to trust it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy import optimize, special
from torch import Tensor

from lissom.compress.compressor import Draft
from lissom.metrics.margins import margin
from lissom.runtime.cascade import Cascade, Scout, later_workload
from lissom.search.candidate import Candidate, evaluate
from lissom.search.plan import Earlier
from lissom.search.shapes.space import Config
from lissom.search.state import Bench, Stint

_TRIAL, _TRAINING = Stint(1.5), Stint(6)
# The few inputs that go on fill the cores less well than a batch does, and find their weights out of the
# cache.
_SMALL_BATCH_COST = 1.7
# A pair fails mostly by flips that its scout was sure of. A fallback that trusts it as far would fail too.
_SAFER = 1.6
_ESCALATED = np.linspace(0.02, 0.6, 59)


def slip_chances(leads: Tensor, changed: Tensor) -> np.ndarray:
    """The chance (N,) that an answer with each lead is not the original's, by a logistic curve.

    A threshold that was set by counting would sit just above the last slip in the sample, and be too low.
    """
    x, y = (leads / leads.median().clamp_min(1e-9)).numpy().astype(float), changed.numpy()

    def surprise(fit: np.ndarray) -> float:
        logits = fit[0] - fit[1] * x
        # A near-tie is about a coin's toss; and with few flips to go by, the curve must not fall too steeply.
        return float((np.logaddexp(0, logits) - y * logits).sum() + fit[0] ** 2 + 0.01 * fit[1] ** 2)

    level, slope = optimize.minimize(surprise, [0, 4]).x
    return special.expit(level - slope * x)


@dataclass(frozen=True)
class _Pairing:
    """A scout and a stronger model, as they are expected to do together."""

    strong: Candidate
    threshold: float
    budget_used: float
    ms: float


def _strain(bench: Bench, unsure: Tensor, strong: Tensor, flips: float) -> float:
    split = bench.job.search
    return bench.goal.budget_used(torch.where(unsure[:, None], strong, split.outputs), split, flips)


def _pairing(
    bench: Bench, outputs: Tensor, ms: float, strong: Candidate, limit: float, lowest: float
) -> _Pairing | None:
    """With the first threshold, from the `lowest`, that keeps the budget_used within `limit`."""
    task, wanted = bench.job.encoder.spec.head.task, bench.job.search.outputs
    leads = margin(task, outputs)
    changed = (
        outputs.argmax(1) != wanted.argmax(1) if task == "classes" else ((outputs > 0) != (wanted > 0)).any(1)
    )
    chances = slip_chances(leads, changed)
    for share, threshold in zip(_ESCALATED, np.quantile(leads.numpy(), _ESCALATED).tolist(), strict=True):
        if threshold < lowest:
            continue
        unsure = leads < threshold
        stands = ~unsure.numpy()
        # Slips with a long lead are beyond the curve, so what was seen counts too.
        flips = (
            100
            * (2 * chances[stands].sum() + max(chances[stands].sum(), changed.numpy()[stands].sum()))
            / 3
            / len(leads)
        )
        if (budget_used := _strain(bench, unsure, strong.outputs, flips)) <= limit:
            return _Pairing(strong, threshold, budget_used, ms + share * _SMALL_BATCH_COST * strong.ms)
    return None


def _best_pairing(
    bench: Bench, outputs: Tensor, ms: float, limit: float = 0.98, lowest: float = 0
) -> _Pairing | None:
    stronger = [one for one in bench.candidates if one.ms > ms and one.budget_used < limit and not one.scout]
    found = filter(None, (_pairing(bench, outputs, ms, strong, limit, lowest) for strong in stronger))
    return min(found, key=lambda pairing: pairing.ms, default=None)


def _to_beat(bench: Bench) -> float:
    return min(
        (one.ms for one in bench.candidates if one.budget_used <= 1), default=bench.job.baseline.teacher_ms
    )


def train_scout(bench: Bench, options: Callable[[float], list[Config]], insist: bool) -> None:
    """Tries the `options` for the time to beat. The best trains on, if it may pay or they `insist`."""
    compressor, to_beat = bench.compressor, _to_beat(bench)
    trials = list({option.shape: option for option in options(to_beat)}.values())
    steps = bench.steps(_TRIAL, trials[0].ms, 0.3 * bench.left / len(trials))
    results: list[tuple[float, Draft, Config]] = []
    for option in trials:
        if bench.left < (2 + bool(results)) * bench.candidate_seconds:
            break
        draft = bench.recover(compressor.original, option.shape, option.ms, steps)
        outputs = compressor.outputs(draft.model, bench.job.search.pool)
        pairing = _best_pairing(bench, outputs, option.ms)
        results.append((pairing.ms if pairing else option.ms + to_beat, draft, option))
    if not results:
        return
    ms, draft, option = min(results, key=lambda result: result[0])
    if insist or ms < 1.2 * to_beat:
        steps = bench.steps(_TRAINING, option.ms, bench.left - 2.5 * bench.candidate_seconds)
        bench.finish(bench.recover(draft, option.shape, option.ms, steps))


def pair_up(bench: Bench, insist: bool) -> None:
    """Adds the best two candidates in a row, if they may pay; and a more cautious pair, to fall back on."""
    to_beat = _to_beat(bench)
    pairs = [
        (pairing, cheap)
        for cheap in bench.candidates
        if (pairing := _best_pairing(bench, cheap.outputs, cheap.ms))
    ]
    if not pairs:
        return
    pairing, cheap = min(pairs, key=lambda pair: pair[0].ms)
    safer = _best_pairing(
        bench, cheap.outputs, cheap.ms, bench.goal.fallback_pressure, _SAFER * pairing.threshold
    )
    if not insist and pairing.ms > 1.05 * to_beat:
        return
    bench.clock.announce("Measuring escalation")
    first, fewer = bench.start(cheap.model), later_workload(bench.job.workload)
    for own in filter(None, (pairing, safer)):
        strong = own.strong
        later = bench.compressor.program(strong.model).start(bench.runtime, fewer)
        runner = Cascade(cheap.model.spec.head.task, [first, later], [own.threshold])
        plan = replace(strong.plan, earlier=Earlier(cheap.plan, own.threshold))
        scout = Scout(cheap.model, own.threshold)
        bench.candidates.append(
            evaluate(bench.compressor, bench.goal, strong.model, plan, runner, scout, own.budget_used)
        )
