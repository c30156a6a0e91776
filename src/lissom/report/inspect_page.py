"""The page of `inspect`."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.figure import Figure

from lissom.inspection.maps import Maps
from lissom.inspection.records import MEANINGS, Finding, Route, Tables
from lissom.report import figures, packing, pages, plots

_SCRIPTS = ("common.js", "maps.js", "heads.js", "experts.js", "start.js")
_SCRIPTED = ("heads", "similarity", "drivers", "experts", "expert_pairs", "expert_tokens")
_CARRIERS = 5
_NAME_LENGTH = 300


@dataclass(frozen=True)
class Shown:
    """One input, with its maps packed, and its route."""

    dataset: str
    name: str
    maps: Maps[dict[str, Any]] | None
    route: Route | None


def main_figures(tables: Tables) -> dict[str, Figure]:
    found = {}
    if (heads := tables.get("heads")) is not None:
        found["entropy_by_depth"] = plots.entropy_by_depth(heads)
        if heads["importance"].sum() > 0:
            found["importance"] = plots.importance(heads)
    if (experts := tables.get("experts")) is not None:
        found["expert_shares"] = plots.expert_shares(
            experts, np.unique(experts["layer"].iloc[[0, -1]]).tolist()
        )
        if len(tables["differences"]):
            found["divergence"] = plots.divergence(tables["differences"])
    return found


def _scripted(table: pd.DataFrame) -> Any:
    short = table.map(lambda cell: float(f"{cell:.4g}") if isinstance(cell, float) else _plain(cell))
    return json.loads(short.to_json(orient="split", index=False, double_precision=15))


def _plain(cell: Any) -> Any:
    return cell[:_NAME_LENGTH].encode(errors="replace").decode() if isinstance(cell, str) else cell


def _input(shown: Shown, kept: int) -> dict[str, Any]:
    own: dict[str, Any] = {"dataset": _plain(shown.dataset), "name": _plain(shown.name)}
    if maps := shown.maps:
        own |= {"layers": maps.layers, "tokens": maps.tokens}
        if maps.picture is None:
            own["rollout"] = packing.text_map(maps.rollout, kept)
        else:
            own |= {
                "rollout": {"overview": packing.overview(maps.rollout)},
                "picture": figures.thumbnail(maps.picture, 448),
            }
    if route := shown.route:
        own["tokens"] = route.tokens
        own["route"] = {
            layer: {
                "experts": experts.tolist(),
                "weights": (1000 * route.weights[layer]).round().astype(int).tolist(),
            }
            for layer, experts in route.experts.items()
        }
    return own


def inspect_page(
    headline: Sequence[tuple[str, str]],
    notes: Sequence[str],
    findings: Sequence[Finding],
    tables: Tables,
    shown: Sequence[Shown],
    kept: int,
    pictures: Mapping[tuple[str, int], str],
    class_token: bool,
    decisions: Sequence[Mapping[str, Any]],
) -> str:
    """`kept` is how many weights each query has in the maps; `pictures` are by data set and row."""
    scripted = {name: tables[name] for name in _SCRIPTED if name in tables}
    if "expert_differences" in tables:
        ranked = tables["expert_differences"].sort_values("divergence", ascending=False)
        scripted |= {
            "carriers": ranked.groupby(["a", "b", "layer"]).head(_CARRIERS),
            "differences": tables["differences"],
        }
    data = {
        "scale": colormaps["viridis"](np.arange(256), bytes=True)[:, :3].tolist(),
        "colours": plots.COLOURS,
        "meanings": [*MEANINGS.items()],
        "classToken": class_token,
        "kept": kept,
        "findings": [
            {name: _plain(value) for name, value in asdict(finding).items()} for finding in findings
        ],
        "tables": {name: _scripted(table) for name, table in scripted.items()},
        "inputs": [_input(one, kept) for one in shown],
        "pictures": {f"{row} {_plain(name)}": picture for (name, row), picture in pictures.items()},
    }
    script, digest = pages.script(*_SCRIPTS)
    return pages.render(
        "inspect.html",
        headline=headline,
        notes=notes,
        findings=findings,
        several=len({one.dataset for one in shown if one.name}) > 1,
        tables=tables,
        decisions=decisions,
        charts={name: figures.chart(figure) for name, figure in main_figures(tables).items()},
        data=data,
        script=script,
        digest=digest,
    )
