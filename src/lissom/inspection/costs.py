"""An adaptive model's decisions on many inputs, as tables."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from lissom.data.pool import nothing_readable, windows
from lissom.data.sources import Example
from lissom.runtime.serving import ServedModel
from lissom.runtime.stage_use import Decided


def _layer_rows(decided: Decided, rows: np.ndarray, prefix: int) -> list[pd.DataFrame]:
    tables = []
    for passage in decided.passages:
        use, (inputs, depth) = passage.use, passage.use.heads.shape
        columns = {
            "block": (use.heads > 0) | (use.mlp > 0),
            "heads": use.heads.int(),
            "mlp": use.mlp > 0,
            "tokens": use.read.int() - prefix,
            "compute": passage.layer_compute,
        }
        places = {
            "row": rows[passage.rows.numpy()].repeat(depth),
            "stage": passage.stage,
            "layer": np.tile(range(depth), inputs),
        }
        tables.append(pd.DataFrame(places | {name: x.flatten().numpy() for name, x in columns.items()}))
    return tables


def tabulate(
    model: ServedModel, examples: Sequence[Example]
) -> tuple[pd.DataFrame, pd.DataFrame, dict[str, str]]:
    """A row for each layer that each input reached; one for each input; and why any could not be read."""
    own, workload, prefix = model.preprocessing, model.workload, model.uncut.stem.prefix
    layers, inputs, unreadable = list[pd.DataFrame](), list[pd.DataFrame](), dict[str, str]()
    for window, batches in windows(examples, own, workload.batch_size, workload.threads):
        unreadable |= {
            examples[row].name: str(item) for row, item in window.items() if isinstance(item, Exception)
        }
        for rows in batches:
            decided = model.decide(own.collate([window[row] for row in rows]))
            layers += _layer_rows(decided, np.array(rows), prefix)
            answers = decided.outputs.argmax(1).tolist() if model.task == "classes" else None
            columns = {
                "row": rows,
                "input": [examples[row].name for row in rows],
                "label": [examples[row].label for row in rows],
                "answer": answers and [model.classes.names[place] for place in answers],
                "stage": decided.stages.numpy(),
                "compute": decided.compute.numpy(),
            }
            inputs.append(pd.DataFrame(columns))
    if not inputs:
        raise nothing_readable(unreadable)
    by_layer, by_input = (
        pd.concat(parts).sort_values("row", kind="stable", ignore_index=True) for parts in (layers, inputs)
    )
    return by_layer, by_input, unreadable


def usage_by_depth(layers: pd.DataFrame) -> pd.DataFrame:
    """Means over the inputs that reached each stage."""
    groups = layers.drop(columns="row").groupby(["stage", "layer"])
    return groups.mean().assign(inputs=groups.size()).reset_index()


def cost_by_class(inputs: pd.DataFrame) -> pd.DataFrame:
    """By label or, where there is none, by answer. The dearest comes first."""
    classes = (
        inputs["label"].astype(object).where(inputs["label"].notna(), inputs["answer"]).dropna().astype(str)
    )
    groups = inputs.assign(escalated=inputs["stage"] > 0).groupby(classes.rename("class"))
    table = groups.agg(inputs=("row", "size"), compute=("compute", "mean"), escalated=("escalated", "mean"))
    return table.sort_values("compute", ascending=False).reset_index()
