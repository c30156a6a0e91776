"""Slims each case with default options, then scores and times it beside its peers, in turns, in one run.

python benchmarks/speed.py DATA [CASE ...]
"""

import argparse
import json
import os
import sys
import time
from pathlib import Path

import lissom  # first, to turn the runtimes' telemetry off

# isort: split
import numpy as np
import pandas as pd
import torch
from cases import BATCH_SIZE, CASES, Case, Task
from peers import Arrays, Contender, on_tensors, peers

BATCHES_A_TURN = 10
CALIBRATION_BATCHES = 38
# A peer that loses more than this many points is no peer.
PEER_MAX_LOSS = 2


def make(case: Case, data: Path, folder: Path) -> dict[str, float]:
    command = Path(sys.executable).with_name("lissom")
    words = [command, "slim", case.model, data / case.train, *case.options, "--device", "cpu", "-o", folder]
    start = time.monotonic()
    _, status, usage = os.wait4(os.posix_spawn(command, [*map(str, words)], os.environ), 0)
    if status:
        sys.exit("lissom slim failed")
    bytes_a_unit = 1 if sys.platform == "darwin" else 1024
    return {"minutes": (time.monotonic() - start) / 60, "peak_gb": usage.ru_maxrss * bytes_a_unit / 1e9}


def batches(task: Task, inputs: list) -> list[Arrays]:
    """In file order. The last is filled up from the start, since some peers take only full batches."""
    full = inputs + (inputs * BATCH_SIZE)[: -len(inputs) % BATCH_SIZE]
    return [task.encode(full[start : start + BATCH_SIZE]) for start in range(0, len(full), BATCH_SIZE)]


def contest(task: Task, contenders: dict[str, Contender], warm_up: list[Arrays]) -> tuple[dict, dict]:
    """Every contender's outputs, and its milliseconds an input in each turn. No input is shown twice."""
    outputs, times = ({name: [] for name in contenders} for _ in range(2))
    for contender in contenders.values():
        for batch in warm_up:
            contender(batch)
    for start in range(0, len(task.inputs), BATCH_SIZE * BATCHES_A_TURN):
        turn = batches(task, task.inputs[start : start + BATCH_SIZE * BATCHES_A_TURN])
        for name, contender in contenders.items():
            time.sleep(0.1)  # for the last contender's threads to stop spinning
            began = time.perf_counter()
            outputs[name] += [contender(batch) for batch in turn]
            times[name].append(1000 * (time.perf_counter() - began) / (len(turn) * BATCH_SIZE))
    return {name: np.concatenate(parts)[: len(task.inputs)] for name, parts in outputs.items()}, times


def measure(name: str, data: Path, out: Path, reuse: bool) -> None:
    case, folder, record = CASES[name], out / name, out / f"{name}-made.json"
    if not (reuse and record.exists()):
        record.write_text(json.dumps(make(case, data, folder)))
    task, random = case.task(case, data), np.random.default_rng(0)
    sample = random.permutation(len(task.calibration))[: CALIBRATION_BATCHES * BATCH_SIZE]
    calibration = batches(task, [task.calibration[row] for row in sample])
    contenders = {
        "PyTorch fp32": on_tensors(task.model),
        **peers(task.model, calibration, out / f"{name}-peers", torch.get_num_threads()),
        "lissom": on_tensors(lissom.load(folder, device="cpu")),
    }
    # A runtime prepares once for each length of text that it meets, which a server would not go on paying.
    outputs, times = contest(task, contenders, calibration[: None if "input_ids" in calibration[0] else 2])

    original = task.outcomes(outputs["PyTorch fp32"])
    resamples = random.integers(len(original), size=(1000, len(original)))
    rows = {}
    for contender in contenders:
        own = task.outcomes(outputs[contender])
        losses = [task.score(original[drawn]) - task.score(own[drawn]) for drawn in resamples]
        rows[contender] = [
            *np.percentile(times[contender], [50, 25, 75]),
            task.score(own),
            task.score(original) - task.score(own),
            *np.percentile(losses, [2.5, 97.5]),
        ]
    table = pd.DataFrame(rows, ["ms", "ms_25", "ms_75", "score", "lost", "lost_2.5", "lost_97.5"]).T
    peer = table.drop(["PyTorch fp32", "lissom"]).query(f"lost <= {PEER_MAX_LOSS}")["ms"].idxmin()
    low, ratio, high = np.percentile(np.divide(times[peer], times["lissom"]), [25, 50, 75])
    made = json.loads(record.read_text())
    print(f"\n{name}: {json.loads((folder / 'summary.json').read_text())['description']}")
    print(
        f"made in {made['minutes']:.1f} minutes and {made['peak_gb']:.1f} GB; {len(task.inputs)} inputs timed"
    )
    print(table.to_string(float_format="{:.3f}".format))
    print(f"lissom is {ratio:.2f}x as fast as {peer} (quartiles {low:.2f} to {high:.2f})", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that docs/benchmarks.md describes")
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)}; all by default")
    parser.add_argument("--out", type=Path, default=Path("out/benchmarks"))
    parser.add_argument("--reuse", action="store_true", help="time the slimmed models of an earlier run")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(unknown)}")
    arguments.out.mkdir(parents=True, exist_ok=True)
    for name in arguments.cases or CASES:
        measure(name, arguments.data, arguments.out, arguments.reuse)
