"""Running a module in PyTorch."""

import copy
from functools import partial

import torch
from torch import Tensor, nn

from lissom.data.batch import AnyBatch, as_tensors
from lissom.nn.encoder import Encoder, WithHidden
from lissom.runtime import cuda
from lissom.runtime.backends import Precision, Runtime
from lissom.runtime.guarded import Guarded, Runner
from lissom.runtime.workload import Workload, torch_threads

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def precision_name(dtype: torch.dtype) -> str:
    return next(name for name, own in DTYPES.items() if own == dtype)


def placed[Module: nn.Module](module: Module, device: str, dtype: torch.dtype) -> Module:
    """The module itself, or a copy if it is elsewhere."""
    weight = next(module.parameters(), None)
    if weight is None or (weight.device, weight.dtype) == (torch.empty(0, device=device).device, dtype):
        return module
    return copy.deepcopy(module).to(device, dtype)


def pytorch(module: nn.Module, workload: Workload, precision: Precision = "fp32") -> Runner:
    """Any module, as it is."""
    title = Runtime("pytorch", precision).title()
    return Guarded(partial(_eager, module, workload, precision), title, workload)


def started(module: nn.Module, runtime: Runtime, workload: Workload, hidden: bool) -> Runner:
    if isinstance(module, Encoder):
        # PyTorch has no int8 kernels worth using here, so it runs the same weights in float.
        module = module.dequantised()
        module = WithHidden(module.spec, module.state_dict()) if hidden else module
    if runtime.launch == "eager" or (isinstance(module, Encoder) and module.spec.gates):
        return _eager(module, workload, runtime.precision)
    module = placed(module, workload.device, DTYPES[runtime.precision])
    session = cuda.Session(module, workload, runtime.compiles)
    return lambda batch: session(as_tensors(batch))


def _eager(module: nn.Module, workload: Workload, precision: Precision) -> Runner:
    dtype = DTYPES[precision]
    module = placed(module, workload.device, dtype)

    def run(batch: AnyBatch) -> Tensor:
        with torch.no_grad(), torch_threads(workload.threads):
            given = {
                name: x.to(workload.device, dtype if x.is_floating_point() else None)
                for name, x in as_tensors(batch).items()
            }
            return module(**given).float()

    return run
