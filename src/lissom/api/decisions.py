"""`model.decisions`: what a slimmed model spent on each input."""

from collections.abc import Sequence
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from lissom.data.images import ImagePreprocessing
from lissom.data.sources import Example
from lissom.errors import OptionError, some
from lissom.inspection import costs as tables
from lissom.nn import Encoder, PatchSpec
from lissom.nn.survivors import surviving_patches
from lissom.report import decision_plots, figures, pages
from lissom.runtime.serving import ServedModel

_EXTREMES = 3


class Decisions:
    """`table` has a row for each layer that each input reached, and `inputs` one for each input.

    Both are joined by `row`, an input's place among those given. In a notebook it shows its charts.
    """

    def __init__(self, model: ServedModel, examples: Sequence[Example]) -> None:
        self._model, self._examples = model, examples
        self.table, self.inputs, self.unreadable = tables.tabulate(model, examples)
        self.usage, self.classes = tables.usage_by_depth(self.table), tables.cost_by_class(self.inputs)

    def figure(self, name: str = "layers", row: int | None = None) -> Figure:
        """The use of "layers", by one input or by all; or the "spread" of their compute."""
        if name not in ("layers", "spread"):
            raise OptionError(f"there is no figure {name!r}; use {some(['layers', 'spread'])}")
        return (
            decision_plots.spread(self.inputs)
            if name == "spread"
            else decision_plots.by_layer(self._layers_of(row))
        )

    def _layers_of(self, row: int | None) -> pd.DataFrame:
        if (layers := self.table if row is None else self.table[self.table["row"] == row]).empty:
            raise OptionError(f"there is no readable input in row {row}; see the table of inputs")
        return layers

    def _views(self, row: int, stage: int) -> list[tuple[str, str]]:
        photos, model = self._model.preprocessing, self._model.stage_modules[stage]
        if not (
            isinstance(photos, ImagePreprocessing)
            and isinstance(model, Encoder)
            and isinstance(model.spec.stem, PatchSpec)
        ):
            return []
        prepared = photos.prepare(self._examples[row].fetch())
        masks = surviving_patches(model, photos.collate([prepared])["pixel_values"])
        return figures.token_views(
            photos.picture(prepared), {at: mask[0] for at, mask in masks.items()}, model.spec.stem
        )

    def section(self, title: str | None = None) -> dict[str, Any]:
        """All that a page shows."""
        ranked, few = self.inputs.sort_values("compute", kind="stable"), len(self.inputs) <= 2 * _EXTREMES
        groups = (
            {"Each input": self.inputs}
            if few
            else {"The cheapest": ranked[:_EXTREMES], "The dearest": ranked[::-1][:_EXTREMES]}
        )
        shown = {
            heading: [
                one
                | {
                    "views": self._views(one["row"], one["stage"]),
                    "layers": self._layers_of(one["row"]).drop(columns="row"),
                    "chart": figures.chart(self.figure("layers", one["row"])),
                }
                for one in group.to_dict("records")
            ]
            for heading, group in groups.items()
        }
        charts = {} if few else {name: figures.chart(self.figure(name)) for name in ("layers", "spread")}
        return {
            "title": title,
            "headline": self.headline,
            "charts": charts,
            "classes": self.classes[: 0 if few else pages.MAX_CLASSES_SHOWN],
            "shown": shown,
        }

    @property
    def headline(self) -> str:
        compute, escalated = self.inputs["compute"], (self.inputs["stage"] > 0).mean()
        rest = f", and {escalated:.0%} went on to a later stage" * (len(self._model.cascade.runners) > 1)
        return (
            f"{len(compute):,} input(s) took {compute.mean():.0%} of the original's multiply-adds "
            f"(from {compute.min():.0%} to {compute.max():.0%}){rest}."
        ) + f" Left out {len(self.unreadable)} that could not be read: {some(self.unreadable, 3)}." * bool(
            self.unreadable
        )

    @property
    def html(self) -> str:
        return pages.render("decisions.html", decisions=[self.section()])

    def __repr__(self) -> str:
        table = self.usage if len(self.inputs) > 1 else self.table.drop(columns="row")
        return self.headline + "\n" + table.to_string(index=False, float_format="{:.3g}".format)

    def _repr_html_(self) -> str:
        return pages.in_frame(self.html)
