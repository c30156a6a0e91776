"""Slims each case with default options, then scores and times it beside its peers, in turns, in one run.

python benchmarks/speed.py DATA [CASE ...]
"""

import copy
import json
import time
from collections.abc import Callable
from pathlib import Path

import harness

# isort: split
import numpy as np
import pandas as pd
import torch
from cases import CASES
from tasks import Arrays, Task

import lissom

INPUTS_A_TURN = 80
BATCHES_A_TURN = 10  # on a GPU
CALIBRATION_INPUTS = 304
GPU_TURNS = 30
# A peer that loses more than this many points is no peer.
PEER_MAX_LOSS = 2
# A peer reaches the final if its heat takes at most this many times the best time.
FINALIST = 1.3
ORIGINAL, SMALL, EXPORTED = "PyTorch fp32", "the small model alone", "the export, on ONNX Runtime"


def batches(task: Task, inputs: list, size: int) -> list[Arrays]:
    """In file order. The last is filled up from the start, since some peers take only full batches."""
    full = inputs + (inputs * size)[: -len(inputs) % size]
    return [task.encode(full[start : start + size]) for start in range(0, len(full), size)]


def joined(parts: list[np.ndarray]) -> np.ndarray:
    """Outputs for each token are padded to the longest text."""
    longest = max(part.shape[1] for part in parts)
    return np.concatenate([np.pad(part, {1: (0, longest - part.shape[1])}) for part in parts])


def in_turns(task: Task, contenders: dict[str, Callable], inputs: list, size: int) -> tuple[dict, dict]:
    """Each contender's outputs, and its milliseconds an input in each turn. No input is shown twice."""
    outputs, times = ({name: [] for name in contenders} for _ in range(2))
    for start in range(0, len(inputs), INPUTS_A_TURN):
        turn = batches(task, inputs[start : start + INPUTS_A_TURN], size)
        for name, contender in contenders.items():
            time.sleep(0.1)  # for the last contender's threads to stop spinning
            began = time.perf_counter()
            outputs[name] += [contender(batch) for batch in turn]
            times[name].append(1000 * (time.perf_counter() - began) / (len(turn) * size))
    return {name: joined(parts)[: len(inputs)] for name, parts in outputs.items()}, times


def reference(task: Task, cache: Path) -> np.ndarray:
    """The original's outputs in fp32. OpenVINO gives them in half the time; PyTorch checks the first."""
    from peers import in_full_precision, on_tensors

    if not (file := cache / "reference.npy").exists():
        original, inputs = in_full_precision(cache), batches(task, task.inputs, 8)
        np.testing.assert_allclose(original(inputs[0]), on_tensors(task.model)(inputs[0]), atol=2e-3)
        np.save(file, joined([*map(original, inputs)])[: len(task.inputs)])
    return np.load(file)


def cpu_contest(task: Task, slimmed: dict[str, Callable], size: int, cache: Path) -> tuple[dict, dict]:
    """Everyone runs a heat. Then lissom and the fastest peers run every test input."""
    from peers import ORT_INT8, on_onnx_runtime, on_tensors, peers, small_alone

    sample = [task.calibration[row] for row in np.random.default_rng(0).permutation(len(task.calibration))]
    others = peers(task.model, batches(task, sample[:CALIBRATION_INPUTS], 8), size, cache)
    original, ours = reference(task, cache), {name: on_tensors(model) for name, model in slimmed.items()}
    warming = batches(task, sample[:CALIBRATION_INPUTS], size)
    ours |= {SMALL: small_alone(task.small, warming[0], size, cache)} if task.small else {}
    exported = lissom.export(slimmed["lissom"].source.name, cache / "export")
    ours[EXPORTED], its_peer = on_onnx_runtime(exported / "onnx" / "model.onnx"), {ORT_INT8: others[ORT_INT8]}
    everyone = {ORIGINAL: on_tensors(task.model), **others, **ours}
    is_text = "input_ids" in warming[0]
    for model in slimmed.values():
        model.preload()
    for contender in everyone.values():
        # A runtime prepares once for each length of text that it meets, which a server would not go on
        # paying.
        for batch in warming[: None if is_text else 2]:
            contender(batch)
    _, heat = in_turns(task, everyone, sample[-(400 if is_text else 32) :], size)
    heat = {name: float(np.median(ms)) for name, ms in heat.items()}
    print("heat, ms an input:", ", ".join(f"{name} {ms:.3g}" for name, ms in heat.items()))
    while True:
        fastest = min(heat[name] for name in others)
        finalists = {name: others.pop(name) for name in list(others) if heat[name] < FINALIST * fastest}
        outputs, times = in_turns(task, finalists | its_peer | ours, task.inputs, size)
        if any(lost(task, outputs[name], original)[1] <= PEER_MAX_LOSS for name in finalists):
            return {ORIGINAL: original, **outputs}, {ORIGINAL: [heat[ORIGINAL]], **times}
        print("lost too much:", ", ".join(finalists))


@torch.no_grad()
def gpu_contest(task: Task, slimmed: Callable, size: int) -> tuple[dict, dict]:
    """The same for photos that are on the GPU already, in the precision that each contender runs in."""
    pixels = [torch.from_numpy(batch["pixel_values"]).cuda() for batch in batches(task, task.inputs, size)]
    peer = torch.compile(
        copy.deepcopy(task.model).to("cuda", torch.bfloat16), mode="reduce-overhead", dynamic=False
    )
    contenders = {
        ORIGINAL: (task.model.cuda(), pixels),
        "PyTorch bf16, compiled, CUDA graphs": (peer, [x.bfloat16() for x in pixels]),
        "lissom": (slimmed, [x.half() for x in pixels]),
    }
    outputs = {
        name: torch.cat([model(x).float().cpu() for x in own]) for name, (model, own) in contenders.items()
    }
    times = {name: [] for name in contenders}
    for _ in range(GPU_TURNS):
        for name, (model, own) in contenders.items():
            began = time.perf_counter()
            for x in own[:BATCHES_A_TURN]:
                model(x)
                torch.cuda.synchronize()
            times[name].append(1000 * (time.perf_counter() - began) / (len(own[:BATCHES_A_TURN]) * size))
    return {name: own[: len(task.inputs)].numpy() for name, own in outputs.items()}, times


def lost(task: Task, outputs: np.ndarray, original: np.ndarray) -> tuple[float, ...]:
    """The score, the points lost, and their 95% interval by a paired bootstrap."""
    own, before = task.outcomes(outputs), task.outcomes(original)
    resamples = np.random.default_rng(0).integers(len(before), size=(1000, len(before)))
    losses = [task.score(before[drawn]) - task.score(own[drawn]) for drawn in resamples]
    return task.score(own), task.score(before) - task.score(own), *np.percentile(losses, [2.5, 97.5])


def measure(
    name: str,
    data: Path,
    out: Path,
    reuse: bool,
    device: str,
    batch_size: int,
    adaptive: bool,
    no_students: bool,
    minutes: float | None,
    earlier: Path | None,
) -> None:
    case = CASES[name].prepared(CASES[name], data, out.resolve() / f"{name}-given")
    folder = out / (name if (device, batch_size) == ("cpu", 8) else f"{name}-{device}-{batch_size}")
    folder = folder.with_name(folder.name + "-adaptive" * adaptive + "-no-students" * no_students)
    words = (
        "slim",
        case.model,
        data / case.train,
        *case.options,
        *["--adaptive"] * adaptive,
        *["--students", "none"] * no_students,
        *["--minutes", minutes] * bool(minutes),
        "--device",
        device,
        "--batch-size",
        batch_size,
    )
    made = harness.make(words, folder, reuse)
    task, slimmed = case.task(case, data), lissom.load(folder, device=device)
    ours = {"lissom": slimmed} | (
        {"earlier": lissom.load(earlier / folder.name.removesuffix("-no-students"), device=device)}
        if earlier
        else {}
    )
    if device == "cpu":
        outputs, times = cpu_contest(task, ours, batch_size, out / f"{name}-peers")
    else:
        outputs, times = gpu_contest(task, slimmed, batch_size)

    varying = {title for title, model in ours.items() if model.is_adaptive or model.counts["escalated"]}
    varying |= {EXPORTED} if "lissom" in varying else set()
    rows = {
        contender: [
            np.mean(times[contender]) if contender in varying else np.median(times[contender]),
            *np.percentile(times[contender], [25, 75]),
            *lost(task, outputs[contender], outputs[ORIGINAL]),
        ]
        for contender in outputs
    }
    table = pd.DataFrame(rows, ["ms", "ms_25", "ms_75", "score", "lost", "lost_2.5", "lost_97.5"]).T
    peer = (
        table.drop([ORIGINAL, SMALL, EXPORTED, *ours], errors="ignore")
        .query(f"lost <= {PEER_MAX_LOSS}")["ms"]
        .idxmin()
    )
    summary = json.loads((folder / "summary.json").read_text())
    print(f"\n{name}: {summary['description']}, on {slimmed.runtime}\n{summary['verdict']}")
    print(f"{made}; {dict(slimmed.counts)}")
    print(table.to_string(float_format="{:.4g}".format))
    against = dict.fromkeys(ours, peer) | ({EXPORTED: "ONNX Runtime int8"} if EXPORTED in times else {})
    for title, rival in against.items():
        low, ratio, high = np.percentile(np.divide(times[rival], times[title]), [25, 50, 75])
        if title in varying:
            # Its turns differ by their inputs, and a median would leave out the hard ones.
            ratio = table["ms"][rival] / table["ms"][title]
        print(f"{title} is {ratio:.2f}x as fast as {rival} (quartiles {low:.2f} to {high:.2f})", flush=True)


if __name__ == "__main__":
    parser = harness.parser(__doc__, CASES)
    parser.add_argument(
        "--device", choices=("cpu", "cuda"), default="cpu", help="cuda is for the cases of photos"
    )
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--adaptive", action="store_true")
    parser.add_argument("--no-students", action="store_true")
    parser.add_argument("--minutes", type=float)
    parser.add_argument("--earlier", type=Path, help="the --out of another run, whose models are timed too")
    harness.main(parser, CASES, measure)
