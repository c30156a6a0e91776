"""What people use today to make a model faster on a CPU, each with its best settings."""

import logging
import warnings
from collections.abc import Callable
from pathlib import Path

import nncf
import numpy as np
import onnxruntime
import openvino
import torch
from onnxruntime.quantization import QuantType, quantize_dynamic
from tasks import Arrays
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

Contender = Callable[[Arrays], np.ndarray]
ORT_INT8 = "ONNX Runtime int8"


def _tensors(batch: Arrays) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(array) for name, array in batch.items()}


def on_tensors(model: Callable[..., torch.Tensor]) -> Contender:
    return torch.inference_mode()(lambda batch: model(**_tensors(batch)).numpy())


def _onnx_runtime_int8(model: torch.nn.Module, example: Arrays, cache: Path) -> Contender:
    exported, quantised = cache / "float.onnx", cache / "int8.onnx"
    if not quantised.exists():
        axes = {name: [0, 1] if array.ndim == 2 else [0] for name, array in example.items()}
        torch.onnx.export(
            model,
            (),
            exported,
            kwargs=_tensors(example),
            input_names=list(example),
            dynamic_axes=axes,
            dynamo=False,
        )
        # Without VNNI, eight bits saturate.
        saturates = not any("vnni" in name for name, has in torch.cpu.get_capabilities().items() if has)
        options = {"per_channel": True, "reduce_range": saturates, "weight_type": QuantType.QInt8}
        quantize_dynamic(exported, quantised, ["MatMul", "Gemm"], **options)
    return on_onnx_runtime(quantised)


def on_onnx_runtime(file: Path) -> Contender:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    # An exported embedder's last output is its embedding.
    return lambda batch: session.run(None, batch)[-1]


def _converted(model: torch.nn.Module, example: Arrays) -> openvino.Model:
    shapes = {name: [-1, -1] if x.ndim == 2 else [-1, *x.shape[1:]] for name, x in example.items()}
    free = {
        name: {axis: torch.export.Dim.DYNAMIC for axis, size in enumerate(shape) if size < 0}
        for name, shape in shapes.items()
    }
    # OpenVINO's own tracing needs TorchScript, which PyTorch no longer has.
    program = torch.export.export(model, (), _tensors(example), dynamic_shapes=free)
    return openvino.convert_model(program, input=shapes)


def small_alone(make: Callable[[], torch.nn.Module], example: Arrays, size: int, cache: Path) -> Contender:
    """On OpenVINO, in its default precision, with the batch split."""
    if not (file := cache / "small.xml").exists():
        with warnings.catch_warnings(action="ignore"):
            openvino.save_model(_converted(make(), example), file, compress_to_fp16=False)
    threads = torch.get_num_threads()
    started = _start(file, size, threads, threads if size % threads == 0 else 1)
    return _padding(started) if "input_ids" in example else started


def _openvino(
    model: torch.nn.Module, calibration: list[Arrays], size: int, cache: Path, threads: int
) -> dict[str, Contender]:
    files = {"OpenVINO": cache / "float.xml", "OpenVINO, NNCF int8": cache / "nncf.xml"}
    if not all(file.exists() for file in files.values()):
        try:
            converted = _converted(model, calibration[0])
        except GuardOnDataDependentSymNode:  # as transformers' Swin does, which ONNX's exporter can trace
            converted = openvino.convert_model(cache / "float.onnx")
            converted.reshape({name: [-1, *x.shape[1:]] for name, x in calibration[0].items()})
        openvino.save_model(converted, files["OpenVINO"], compress_to_fp16=False)
        attends = any(isinstance(part, torch.nn.LayerNorm) for part in model.modules())
        quantised = nncf.quantize(
            converted,
            nncf.Dataset(calibration),
            subset_size=len(calibration),
            model_type=nncf.ModelType.TRANSFORMER if attends else None,
        )
        openvino.save_model(quantised, files["OpenVINO, NNCF int8"], compress_to_fp16=False)

    started = {name: _start(file, size, threads, streams=1) for name, file in files.items()}
    if size % threads == 0 and threads > 1:
        # Each core takes its own share of the batch: not OpenVINO's default, but lissom may choose it.
        started["OpenVINO, NNCF int8, batch split"] = _start(
            files["OpenVINO, NNCF int8"], size, threads, threads
        )
    if "input_ids" in calibration[0]:
        started["OpenVINO, NNCF int8, padded"] = _padding(started["OpenVINO, NNCF int8"])
    return started


def _padding(contender: Contender) -> Contender:
    """To a multiple of 8 tokens, as lissom does, so that the runtime meets fewer lengths."""
    return lambda batch: contender(
        {name: np.pad(x, ((0, 0), (0, -x.shape[1] % 8))) for name, x in batch.items()}
    )


def _start(file: Path, size: int, threads: int, streams: int) -> Contender:
    model, share = openvino.Core().read_model(file), size // streams
    # Fixed shapes are faster, so only a text's length is left free.
    model.reshape({port.any_name: [share, *list(port.partial_shape)[1:]] for port in model.inputs})
    compiled = openvino.Core().compile_model(
        model, "CPU", {"NUM_STREAMS": streams, "INFERENCE_NUM_THREADS": threads}
    )
    requests = [compiled.create_infer_request() for _ in range(streams)]

    def run(batch: Arrays) -> np.ndarray:
        if streams == 1:
            return requests[0].infer(batch, share_inputs=True)[0]
        shares = [{name: x[i * share : (i + 1) * share] for name, x in batch.items()} for i in range(streams)]
        for request, own in zip(requests, shares, strict=True):
            request.start_async(own, share_inputs=True)
        for request in requests:
            request.wait()
        return np.concatenate([request.get_output_tensor().data for request in requests])

    return run


def in_full_precision(cache: Path) -> Contender:
    """The original, once `peers` has converted it."""
    compiled = openvino.Core().compile_model(cache / "float.xml", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return lambda batch: compiled(batch)[0]


def peers(model: torch.nn.Module, calibration: list[Arrays], size: int, cache: Path) -> dict[str, Contender]:
    """Each peer of `model`, for batches of this `size`. Those already in `cache` are not made again."""
    threads = torch.get_num_threads()
    cache.mkdir(parents=True, exist_ok=True)
    nncf.set_log_level(logging.ERROR)
    nncf.disable_logging()
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        return {
            ORT_INT8: _onnx_runtime_int8(model, calibration[0], cache),
            **_openvino(model, calibration, size, cache, threads),
        }
