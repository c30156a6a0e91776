"""The figures of an adaptive model's decisions."""

import pandas as pd
from matplotlib.figure import Figure

from lissom.report.plots import COLOURS, counting, panels

_USES = {
    "block": "Block used",
    "heads": "Heads used",
    "mlp": "MLP used",
    "tokens": "Tokens read",
    "compute": "Relative compute",
}


def by_layer(layers: pd.DataFrame) -> Figure:
    """Of one input; or the mean of many, in a band from their 5th to their 95th percentile."""
    figure, (row,) = panels(1, len(_USES), 11, 2.4)
    for axes, (column, title) in zip(row, _USES.items(), strict=True):
        for (stage, own), colour, marker in zip(layers.groupby("stage"), COLOURS, "os^", strict=False):
            values = own[column].astype(float).groupby(own["layer"])
            mean = values.mean()
            axes.plot(mean.index, mean, color=colour, marker=marker, markersize=3, label=f"stage {stage}")
            axes.fill_between(
                mean.index, values.quantile(0.05), values.quantile(0.95), color=colour, alpha=0.2
            )
        counting(axes, most=6, xlabel="Layer", title=title)
        axes.set_ylim(0, 1.08 * max(1.0, float(layers[column].max())))
    if layers["stage"].nunique() > 1:
        row[0].legend()
    return figure


def spread(inputs: pd.DataFrame) -> Figure:
    figure, ((axes,),) = panels(1, 1, 6, 2.4)
    axes.hist(inputs["compute"], 30, range=(0, 1.05 * inputs["compute"].max()), color=COLOURS[0])
    axes.set(xlabel="Share of the original's multiply-adds", ylabel="Inputs")
    return figure
