"""Tries the uncut model in int8. If that pays, every later model is quantised alike."""

from collections.abc import Iterator

import numpy as np

from lissom.compress.compressor import Step
from lissom.compress.graph_quantization import QuantizeGraph, layer_divergences
from lissom.compress.quantization import Quantize
from lissom.errors import ModelError
from lissom.models.model import Model
from lissom.nn import Encoder
from lissom.runtime import backends
from lissom.runtime.graph import is_int8
from lissom.search import constants
from lissom.search.candidate import Candidate
from lissom.search.state import Strategy


class Quantization(Strategy):
    levers = ("int8",)
    time_share = 0

    @classmethod
    def obstacles(cls, model: Model) -> dict[str, str]:
        return {}

    def propose_quickly(self) -> None:
        state, evaluator = self.state, self.evaluator
        runtimes = [one for one in backends.available(self.job.workload) if one.backend != "pytorch"]
        # A size is a count of parameters, which int8 does not change; it would only cost quality.
        if not runtimes or (self.budget.size and not self.budget.speedup):
            return
        float_ms, chosen = state.finished_uncut.ms, None
        for step in self._steps():
            try:
                candidate = evaluator.evaluate(state.uncut, [step], runtimes=runtimes)
            except ModelError:
                evaluator.note("No runtime runs the model in int8")
                break
            if not is_int8(candidate.model.module):
                break
            state.candidates.append(candidate)
            if candidate.ms > constants.INT8_GAIN * float_ms:
                break
            chosen, runtimes = candidate if candidate.budget_used <= 1 else chosen, [candidate.runtime]
            if self._leaves_room(candidate):
                break
        if chosen:
            evaluator.runtime, state.finishing = chosen.runtime, chosen.model.steps[-1:]

    def _leaves_room(self, candidate: Candidate) -> bool:
        if self.budget.allowed is None:
            return candidate.quality.agreement.value >= constants.INT8_AGREEMENT
        return candidate.budget_used <= constants.INT8_BUDGET

    def _steps(self) -> Iterator[Step]:
        """From the fastest to the safest. An encoder's own step leaves its sensitive layers in float."""
        if self.evaluator.seconds_left <= 0:
            return
        if isinstance(self.job.module, Encoder):
            yield Quantize()
            return
        yield QuantizeGraph()
        if self.evaluator.units_left < constants.LEAST_CUTTING_UNITS:
            return
        with self.evaluator.traced("Finding the layers that are most sensitive to int8"):
            each = layer_divergences(self.evaluator.compressor, self.state.uncut.module)
        order = np.argsort(each, kind="stable")
        kept = (
            np.count_nonzero(each[order].cumsum() <= share * each.sum())
            for share in constants.INT8_DIVERGENCE_SHARES
        )
        for count in dict.fromkeys(kept):
            if 0 < count < len(each) and self.evaluator.units_left > 1:
                yield QuantizeGraph(tuple(sorted(order[count:].tolist())))
