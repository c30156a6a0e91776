"""What `inspect` returns."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from lissom.api.outputs import Inputs
from lissom.api.result import Result
from lissom.data.sources import Example
from lissom.data.texts import TextPreprocessing
from lissom.errors import OptionError, some
from lissom.inspection import experts, views
from lissom.inspection.maps import LayerMaps, Maps
from lissom.inspection.records import MEANINGS, Route, Tables
from lissom.inspection.subject import Subject
from lissom.inspection.views import Numbers
from lissom.report import plots
from lissom.report.inspect_page import main_figures
from lissom.runtime import folder


class Inspection(Result):
    """Each of `tables` is also an attribute, such as `heads`, `experts` and `differences`."""

    def __init__(
        self,
        place: Path,
        inputs: Inputs,
        summary: dict[str, Any],
        printed: str,
        html: str,
        tables: Tables,
        subject: Subject,
        first: Example,
    ) -> None:
        (place / folder.REPORT).write_text(html, "utf-8")
        super().__init__(place, "inspect", inputs, summary, printed, html)
        self.tables, self._subject, self._first = tables, subject, first

    def __getattr__(self, name: str) -> pd.DataFrame:
        if name not in (tables := self.__dict__.get("tables", {})):
            raise AttributeError(f"there is no table {name!r}, only {some(tables, len(tables))}")
        return tables[name]

    @property
    def findings(self) -> list[str]:
        return [finding["text"] for finding in self.summary["findings"]]

    def maps(self, item: object = None, layers: Numbers = None) -> Maps[LayerMaps]:
        """The raw attention of a photo or a text; by default, of the first that the report shows."""
        wanted = views.chosen("layers", layers, self._subject.layers)
        item = self._first.fetch() if item is None else item
        return views.maps_of(self._subject, item, lambda layer, maps: maps if layer in wanted else None)

    def route(self, text: str | None = None) -> Route:
        """The experts of each token of a text, at each layer."""
        preprocessing = self._subject.preprocessing
        if not (self._subject.mixtures and isinstance(preprocessing, TextPreprocessing)):
            raise OptionError("the model has no experts; maps() gives its attention")
        return experts.trace(self._subject, self._first.fetch() if text is None else text, preprocessing)

    def figure(
        self,
        name: str,
        *,
        dataset: str | None = None,
        layer: int | None = None,
        head: int | None = None,
        item: object = None,
    ) -> Figure:
        """One of the figures that docs/inspecting.md lists. `item` is as for `maps`."""
        tables = self.tables
        names = [one["name"] for one in self.summary["datasets"]]
        if dataset not in (None, *names):
            raise OptionError(f"there is no data set {dataset!r}, only {some(names)}")

        def rows(title: str) -> pd.DataFrame:
            return tables[title][tables[title]["dataset"] == (dataset or names[0])]

        def one(option: str, wanted: int | None, existing: Any) -> int:
            return min(views.chosen(option, wanted, existing))

        def overlay() -> Figure:
            at = one("layer", layer, self._subject.layers)
            return plots.one_map(
                self.maps(item, at), (at, one("head", head, self._subject.layers[at].numbers))
            )

        numbers = {number for heads in self._subject.layers.values() for number in heads.numbers}
        makers: dict[str, Callable[[], Figure]] = {
            "maps": lambda: plots.head_grid(self.maps(item, layer), sorted(numbers)),
            "head": overlay,
            "rollout": lambda: plots.one_map(self.maps(item, min(self._subject.layers)), None),
        }
        if "heads" in tables:
            measured = tables["heads"].dropna(axis=1, how="all")
            makers |= {
                f"{key}_map": partial(plots.heat_map, rows("heads"), key)
                for key in MEANINGS
                if key in measured
            }
            pairs = rows("similarity")
            makers["similarity"] = lambda: plots.similarity(
                pairs[pairs["layer"] == one("layer", layer, pairs["layer"])]
            )
        if "experts" in tables and layer is not None:
            makers["expert_shares"] = lambda: plots.expert_shares(
                tables["experts"], [one("layer", layer, self._subject.mixtures)]
            )
        if name in makers:
            return makers[name]()
        if name not in (whole := main_figures(tables)):
            raise OptionError(f"there is no figure {name!r}; use one of {some([*whole, *makers], 50)}")
        return whole[name]
