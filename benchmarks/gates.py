"""Gates alone: their quality, their arithmetic, and their time beside the same model without them.

python benchmarks/gates.py DATA [CASE ...]
"""

import json
from pathlib import Path

import harness

# isort: split
import numpy as np
import torch
from cases import CASES
from speed import batches, lost
from tasks import Task
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import lissom
from lissom.api.load import Overrides, open_model
from lissom.models.convert import convert
from lissom.nn.gates.policy import TokenGate
from lissom.runtime import backends
from lissom.runtime.program import Program
from lissom.runtime.saved import read_model
from lissom.runtime.timing import time_in_turns
from lissom.runtime.workload import Workload

SHARE = 0.5
COUNTED_INPUTS = 96
# Each batch is timed once, after as many others have warmed the runtime's kernels.
TIMED_INPUTS = {"bf16": 160, "fp32": 48}


def tensors(task: Task, inputs: list, size: int) -> list[dict]:
    return [{name: torch.from_numpy(x) for name, x in batch.items()} for batch in batches(task, inputs, size)]


def counted(model: torch.nn.Module, own: list[dict]) -> float:
    """Multiply-adds, by PyTorch's counter."""
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        for batch in own:
            model(**batch)
    return counter.get_total_flops() / 2


def at_random(gated: torch.nn.Module, own: list[dict]) -> np.ndarray:
    """The outputs if each gate keeps, for each input, the number of tokens that it would have."""
    gates, outputs = [policy.tokens for policy in gated.policies if policy.tokens], []
    for batch in own:
        counts = [
            visit.present.sum(1)
            for visit, one in zip(gated.visit(batch)[1], gated.spec.gates, strict=True)
            if one.tokens
        ]

        def draw(gate: TokenGate, inputs: tuple, logits: torch.Tensor, counts: list = counts) -> torch.Tensor:
            luck = torch.rand(logits.shape) + (inputs[2] > 0)
            luck[:, : gate.prefix] = 3
            return counts[gates.index(gate)][:, None] - 0.5 - luck.argsort(1, descending=True).argsort(1)

        hooks = [gate.register_forward_hook(draw) for gate in gates]
        with torch.autocast("cpu", torch.bfloat16):
            outputs.append(gated(**batch).float())
        for hook in hooks:
            hook.remove()
    return torch.cat(outputs).numpy()


@torch.no_grad()
def measure(name: str, data: Path, out: Path, reuse: bool) -> None:
    case, place = CASES[name], out / f"{name}-gates"
    made = harness.make(
        ("slim", case.model, data / case.train, "--compute", SHARE, "--device", "cpu"), place, reuse
    )
    task, model, saved = case.task(case, data), lissom.load(place, device="cpu"), read_model(place)
    gated, own, count = saved.stages[0].module, tensors(task, task.inputs, 8), len(task.inputs)
    print(f"\n{name}: {json.loads((place / 'summary.json').read_text())['description']}; {made}")

    torch.manual_seed(0)
    original = torch.cat([task.model(**batch) for batch in own]).numpy()[:count]
    answers = {
        model.runtime: torch.cat([model(**batch) for batch in own]).numpy(),
        "random tokens": at_random(gated, own),
    }
    for title, outputs in answers.items():
        print(
            "{}: {:.2f}, {:.2f} lost ({:.2f} to {:.2f})".format(title, *lost(task, outputs[:count], original))
        )

    order = np.random.default_rng(0).permutation(count)
    mixed = [task.inputs[row] for row in order]
    compute = model.decisions(mixed).inputs["compute"]
    print(f"reported compute: {compute.mean():.4f}; from {compute.min():.3f} to {compute.max():.3f}")
    sample = tensors(task, mixed[:COUNTED_INPUTS], 8)
    print(
        f"on {COUNTED_INPUTS} inputs: reported {compute[:COUNTED_INPUTS].mean():.4f}, "
        f"counted {counted(gated, sample) / counted(task.model, sample):.4f}",
        flush=True,
    )

    programs = (
        Program(convert(open_model(case.model, Overrides()).anatomy), sample[0]),
        saved.stages[0],
    )
    for size in (1, 8):
        workload = Workload.of(size, device="cpu")
        runtimes = [
            backends.available(workload)[0],
            backends.Runtime("openvino", "fp32", size > 1),
            backends.ONNX_RUNTIME,
        ]
        for runtime in runtimes:
            timed = TIMED_INPUTS[runtime.precision]
            runners = dict(enumerate(program.start(runtime, workload) for program in programs))
            warming = timed * (3 if runtime.backend == "openvino" else 1)
            for batch in tensors(task, mixed[timed : timed + warming], size):
                runners[1](batch)
            fresh = tensors(task, mixed[:timed], size)
            times = time_in_turns(runners, fresh, 3, {1: fresh})
            before, now, slow = np.median(times[0]), times[1].mean(), np.percentile(times[1], 95)
            print(
                f"batch {size}, {runtime.title()}: {before:.3g} -> {now:.3g} ms (95th percentile "
                f"{slow:.3g}), {before / now:.2f}x",
                flush=True,
            )


if __name__ == "__main__":
    harness.main(harness.parser(__doc__, ["general"]), ["general"], measure)
