"""The search over gates: train them once, then try the thresholds on either side."""

from dataclasses import replace

import numpy as np
import torch

from lissom.compress.compressor import Draft
from lissom.compress.token_reduction import without_unused
from lissom.nn.work import Use, relative_work
from lissom.search.candidate import Candidate
from lissom.search.plan import Shape
from lissom.search.state import Bench, Stint

# Gates learn with everything computed. Then they are fixed, and the weights recover at the true cost.
_LEARNING, _RECOVERING = Stint(3), Stint(6)
_FIRST_SHARE = 0.6
_TRIES = 3


def search_gates(bench: Bench, parent: Draft, seconds: float) -> None:
    """Gates take the place of the token schedule of `parent`, and keep its other cuts."""
    job, goal, spec = bench.job, bench.goal, parent.model.spec
    plain = replace(
        spec, layers=tuple(replace(one, tokens=None, merge=False, pooled=False) for one in spec.layers)
    )
    plain = replace(plain, layers=without_unused(plain))
    length = torch.tensor([float(job.encoder.spec.flow[0][0])])
    fixed, most = (
        float(relative_work(one, Use.fixed(one, length), job.encoder.spec)) for one in (spec, plain)
    )
    share = goal.compute or (min(fixed, 0.85 * most) if parent.rounds else _FIRST_SHARE)

    # Masking costs about half as much again as the uncut model's own pass.
    ms, shape = job.baseline.teacher_ms, Shape.of(plain)
    steps = bench.steps(_LEARNING, 1.5 * most * ms, 0.4 * seconds)
    draft = bench.recover(parent, shape, 1.5 * most * ms, steps, share)
    draft = bench.recover(draft, shape, share * ms, bench.steps(_RECOVERING, share * ms, 0.4 * seconds))
    for _ in range(_TRIES):
        candidate = bench.finish(draft, share)
        wanted = float(np.clip(share * _correction(bench, candidate), 0.1 * most, most))
        if goal.compute or abs(wanted - share) < 0.015 or bench.left < bench.candidate_seconds:
            return
        share = wanted


def _correction(bench: Bench, candidate: Candidate) -> float:
    """Strain falls about as the cube of the compute, and time rises about in step with it."""
    pressure = max(bench.pressure(candidate), 0.3) / 0.93
    return 1 / pressure if bench.goal.allowed is None else pressure ** (1 / 3)
