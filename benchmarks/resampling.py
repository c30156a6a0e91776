"""How often a certified model is truly over its budget, on resamples of stored outputs.

python benchmarks/resampling.py DATA [CASE ...]

First run speed.py, with the same --out, on `flowers` and on `dogs --no-students`.
"""

from dataclasses import replace
from pathlib import Path

import harness

# isort: split
import numpy as np
import torch
from cases import CASES
from peers import on_tensors
from speed import batches, reference

import lissom
from lissom.compress.compressor import Split
from lissom.data.pool import Pool
from lissom.metrics.metric import Truth
from lissom.metrics.tasks import metric_of
from lissom.runtime.cascade import composed
from lissom.search.candidate import Finalist
from lissom.search.certification import certify
from lissom.search.request import Request
from lissom.search.stage_budget import StageBudget

RESAMPLES, SIZES = 200, (150, 400, 1500)
# The case of speed.py, and the folder that it made.
MODELS = {
    "labelled": ("dogs", "dogs-no-students"),
    "unlabelled": ("dogs", "dogs-no-students"),
    "embedder": ("flowers", "flowers"),
}


def stored(name: str, folder: str, data: Path, out: Path) -> dict:
    """The first stage's and the original's outputs for the test inputs, which stand for all inputs."""
    if not (file := out / f"{folder}-outputs.pt").exists():
        task, model = CASES[name].task(CASES[name], data), lissom.load(out / folder)
        run, (width,) = on_tensors(lambda **batch: model.cascade.runners[0](batch)), model.output_shape
        first = np.concatenate([run(batch)[:, :width] for batch in batches(task, task.inputs, 8)])
        original, labels = reference(task, out / f"{name}-peers"), np.full(len(task.inputs), -1)
        if model.task == "classes":
            original = original[:, model.classes.indices]
            labels = np.argmax([task.outcomes(np.tile(row, (len(labels), 1))) for row in np.eye(width)], 0)
        arrays = {"first": first[: len(labels)], "original": original, "labels": labels}
        torch.save({"task": model.task, **{key: torch.from_numpy(x) for key, x in arrays.items()}}, file)
    return torch.load(file)


def sequence_of(task: str, first: torch.Tensor, original: torch.Tensor) -> tuple[list, list[Finalist]]:
    """A cascade at 40 thresholds. For an embedder: the slimmed model's errors at 16 scales."""
    if task == "embedding":
        outputs = [original + scale * (first - original) for scale in np.geomspace(0.3, 3, 16)]
        return outputs, [Finalist((at,), (), 0, 0) for at in range(len(outputs))]
    margins = first.topk(2).values.diff().abs()
    thresholds = np.quantile(margins, np.linspace(0.8, 0, 40) ** 2)
    return [first, original], [Finalist((0, 1), (float(one),), 0, 0) for one in thresholds]


def measure(name: str, data: Path, out: Path, reuse: bool) -> None:
    task, first, original, labels = stored(*MODELS[name], data, out).values()
    labels, by_labels = labels.numpy(), name == "labelled"
    metric = metric_of(task, original, labels, [*map(str, range(original.shape[1]))])
    # This first stage alone is within the default agreement, which could then never be missed.
    request = Request(min_agreement=98 if name == "unlabelled" else None)
    allowed, truth = (
        request.allowed(metric.measure, by_labels),
        Truth(original, labels if by_labels else None),
    )
    outputs, sequence = sequence_of(task, first, original)
    answers = {one: composed(task, [outputs[at] for at in one.stages], one.thresholds) for one in sequence}
    true = {one: 100 * metric.losses(answers[one], truth).mean() for one in sequence}
    print(
        f"{name}: {allowed:g} allowed; true losses from {min(true.values()):.2f} to {max(true.values()):.2f}"
    )
    budget = StageBudget(allowed, None, None, None, 90, "", metric, by_labels, None, (), 0, 0, False)
    random = np.random.default_rng(0)
    for size in SIZES:
        losses = []
        for _ in range(RESAMPLES):
            rows = random.integers(len(labels), size=size)
            # A vector that is drawn twice must not be its own neighbour.
            groups = rows if task == "embedding" else np.arange(size)
            check = Split(Pool(None, [], [], labels[rows]), original[rows], labels[rows], groups)
            own = replace(budget, groups=size, labelled_groups=size * by_labels)
            passed, _ = certify(
                sequence, lambda one, rows=rows, check=check: [(answers[one][rows], check)], own
            )
            losses.append(true[passed[-1]] if passed else 0)
        over = np.mean(np.array(losses) > allowed)
        print(
            f"  {size} inputs: over the budget in {over:.1%}; mean true loss {np.mean(losses):.2f}",
            flush=True,
        )


if __name__ == "__main__":
    harness.main(harness.parser(__doc__, MODELS), MODELS, measure)
