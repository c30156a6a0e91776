"""Embeds the `text` column of a Parquet data set with Ray Data, and keeps its other columns.

    python examples/embed_with_ray.py MODEL TEXTS.parquet OUT_FOLDER

It starts a local cluster with two workers, unless RAY_ADDRESS names one. Every node needs MODEL at that path.
"""

import os
import sys
from pathlib import Path

os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")

import numpy as np
import ray

import lissom

WORKERS = 2


class Embedder:
    def __init__(self, folder):
        self.model = lissom.load(folder, threads=1)

    def __call__(self, batch):
        # A row with no text keeps its place, with an error and a vector of NaN.
        table = lissom.run(self.model, batch["text"].tolist())
        blank = np.full(self.model.output_shape, np.nan, np.float32)
        vectors = np.stack([one if isinstance(one, np.ndarray) else blank for one in table["embedding"]])
        return batch | {"embedding": vectors, "error": table["error"].fillna("").to_numpy()}


if __name__ == "__main__":
    model, source, target = (str(Path(word).resolve()) for word in sys.argv[1:])
    # One more CPU than workers, so that reading and writing are never left without.
    ray.init(**{} if "RAY_ADDRESS" in os.environ else {"num_cpus": WORKERS + 1, "include_dashboard": False})
    ray.data.read_parquet(source).map_batches(
        Embedder,
        fn_constructor_args=[model],
        compute=ray.data.ActorPoolStrategy(size=WORKERS),
        batch_size=256,
        num_cpus=1,
    ).write_parquet(target, mode=ray.data.SaveMode.ERROR)
