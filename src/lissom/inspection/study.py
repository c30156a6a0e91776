"""Every measurement that `inspect` makes, for every data set."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from lissom.data.pool import nothing_readable
from lissom.data.texts import TextPreprocessing
from lissom.inspection import experts, heads
from lissom.inspection.dataset import Dataset, Observation, observe
from lissom.inspection.records import Tables
from lissom.inspection.subject import Subject
from lissom.inspection.text_heads import copying_scores
from lissom.models.language import is_offloaded
from lissom.runtime.workload import Workload
from lissom.training.processes import ProcessGroup

# Of each text in the sample, for the experts' contributions and characteristic tokens.
_TRACED_TOKENS = 256


@dataclass(frozen=True)
class Study:
    subject: Subject
    workload: Workload
    attention: bool
    sample: int
    exact: bool
    seed: int
    announce: Callable[[str], None]

    def observe(self, datasets: Sequence[Dataset], processes: ProcessGroup) -> list[Observation]:
        return [
            observe(self.subject, one, self.workload, self.attention, self.announce, processes)
            for one in datasets
        ]

    def tables(self, observations: Sequence[Observation]) -> Tables:
        subject, parts = self.subject, defaultdict(list)
        for seen in observations:
            if not seen.inputs:
                raise nothing_readable(
                    {seen.dataset.examples[row].name: why for row, why in seen.unreadable.items()}
                )
        probed = [copying_scores(subject, self.seed)] if self.attention and subject.is_text else []
        for seen in observations:
            own = (
                heads.head_tables(subject, seen, [*probed, *self._importance(seen)]) if self.attention else {}
            )
            for title, table in (own | (self._experts(seen) if subject.mixtures else {})).items():
                table.insert(0, "dataset", seen.dataset.name)
                parts[title].append(table)
        tables = {title: pd.concat(own, ignore_index=True) for title, own in parts.items()}
        if subject.mixtures:
            self.announce("Testing whether the data sets differ")
            tables |= experts.difference_tables([*subject.mixtures], observations, self.seed)
        return tables

    def _importance(self, seen: Observation) -> Iterator[heads.Scores]:
        if not self.sample:
            return
        self.announce(f"Estimating each head's importance for {seen.dataset.name}")
        batches = heads.sample_batches(self.subject, seen.sample(self.sample))
        metric = heads.metric_for(self.subject, batches)
        # Gradients would hold every weight in memory at once.
        if not is_offloaded(self.subject.model):
            yield heads.estimate_importance(self.subject, metric, batches, self.seed)
        if self.exact:
            yield heads.measure_importance(self.subject, metric, batches, self.announce)

    def _experts(self, seen: Observation) -> Tables:
        self.announce(f"Measuring what each expert adds for {seen.dataset.name}")
        text, sizes = self.subject.preprocessing, dict[int, np.ndarray]()
        assert isinstance(text, TextPreprocessing)
        text = text.overridden(max_length=min(_TRACED_TOKENS, text.max_length))
        routes = [
            experts.trace(self.subject, example.fetch(), text, sizes) for example in seen.sample(self.sample)
        ]
        return experts.expert_tables(self.subject, seen, routes, sizes)
