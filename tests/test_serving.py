"""A loaded model in a server: failed calls, large batches, threads, forks, copies and odd machines."""

import copy
import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import onnxruntime
import openvino
import pytest
import torch
import toys
from test_gates import fickle

import lissom
from lissom.models.convert import anatomy_of, convert
from lissom.models.loading import Loader
from lissom.nn import Encoder
from lissom.runtime import cuda, limits, pieces
from lissom.runtime.backends import Runtime
from lissom.runtime.program import Program
from lissom.runtime.workload import Workload, machine
from lissom.spec import GateSpec

TESTS = Path(__file__).parent
TEXT, PHOTOS, GRAPH, TWO_STAGES = (
    TESTS / "fixtures" / f"format-{name}" for name in ("1/text", "1/photos", "2/photos", "3/photos")
)
BACKENDS = ["openvino", "onnxruntime", "pytorch"]


def photos(count):
    random = np.random.default_rng(0)
    return [toys.stripes(toys.CLASSES[row % 5], random) for row in range(count)]


def assert_close(outputs, expected):
    np.testing.assert_allclose(outputs, expected, atol=1e-3, rtol=1e-3)


@pytest.fixture(scope="module")
def programs():
    gated, _ = fickle("timm-vit")
    gated = gated.changed(gates=tuple(GateSpec(tokens=gates.tokens) for gates in gated.spec.gates))
    assert pieces.suits(gated)
    models = {"text": toys.encoder("bert"), "photos": toys.encoder(), "pieces": gated}
    return {name: Program(model, toys.inputs_for(model, 2)) for name, model in models.items()}


def case(program, count, seed, length=24):
    """Inputs, and PyTorch's own outputs for them."""
    inputs = toys.inputs_for(program.module, count, seed, length)
    with torch.no_grad():
        return inputs, program.module(**inputs)


@contextmanager
def nth_inference(number, instead):
    """OpenVINO does `instead` in place of that one, counted from 0."""
    calls = []

    def wrapped(real):
        def call(*arguments, **named):
            calls.append(real)
            return instead() if len(calls) == number + 1 else real(*arguments, **named)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("infer", "start_async"):
            patch.setattr(openvino.InferRequest, name, wrapped(getattr(openvino.InferRequest, name)))
        yield


@pytest.mark.parametrize(
    ("kind", "split", "number"),
    [("text", False, 0), ("text", True, 1), ("photos", False, 0), ("photos", True, 0), ("pieces", False, 1)],
)
def test_an_output_that_openvino_did_not_write_is_never_returned(programs, kind, split, number):
    run = programs[kind].start(Runtime("openvino", "fp32", split), Workload.of(4, 2, "cpu"))
    (first, right), (second, also_right) = (case(programs[kind], 4, seed) for seed in (0, 1))
    earlier = run(first)
    with nth_inference(number, lambda: None), pytest.raises(MemoryError):
        run(second)
    assert_close(run(second), also_right)
    assert_close(earlier, right)


@pytest.mark.parametrize(
    ("failure", "raised"),
    [
        (KeyboardInterrupt(), KeyboardInterrupt),
        (RuntimeError("Exception from node.cpp:\nSubgraph node can't alloc\n"), MemoryError),
        (RuntimeError("anything else"), lissom.ModelError),
    ],
)
def test_a_call_that_stops_half_way_leaves_nothing_behind(programs, failure, raised):
    run = programs["text"].start(Runtime("openvino", "fp32", True), Workload.of(4, 2, "cpu"))
    (first, _), (second, right) = (case(programs["text"], 4, seed) for seed in (0, 1))
    with nth_inference(1, Mock(side_effect=failure)), pytest.raises(raised):
        run(first)
    assert_close(run(second), right)


def test_an_input_of_nan_is_not_taken_for_a_failure(programs):
    run = programs["photos"].start(Runtime("openvino", "fp32"), Workload.of(4, 2, "cpu"))
    inputs, right = case(programs["photos"], 4, 0)
    inputs["pixel_values"][0] = torch.nan
    assert_close(run(inputs)[1:], right[1:])


@pytest.mark.parametrize("backend", BACKENDS)
def test_threads_each_keep_their_own_answers(programs, backend):
    run = programs["text"].start(Runtime(backend, "fp32"), Workload.of(4, 2, "cpu"))
    cases = [case(programs["text"], 1 + seed % 4, seed) for seed in range(12)]
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(run, [inputs for inputs, _ in cases]))
    for answer, (_, right) in zip(answers, cases, strict=True):
        assert_close(answer, right)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", ["text", "photos"])
def test_a_large_batch_runs_in_bounded_parts(programs, kind, backend, monkeypatch):
    count, limit = (150, limits.MAX_TOKENS) if kind == "text" else (1400, limits.MAX_VALUES)
    (inputs, right), sizes = case(programs[kind], count, 0, length=150), []
    run = programs[kind].start(Runtime(backend, "fp32"), Workload.of(count, 1, "cpu"))
    owner, name = {
        "openvino": (openvino.InferRequest, "infer"),
        "onnxruntime": (onnxruntime.InferenceSession, "run"),
        "pytorch": (Encoder, "forward"),
    }[backend]
    real = getattr(owner, name)

    def watched(*arguments, **named):
        sizes.append(np.prod((arguments[-1] if arguments[1:] else named)[next(iter(inputs))].shape))
        return real(*arguments, **named)

    monkeypatch.setattr(owner, name, watched)
    assert_close(run(inputs), right)
    assert 1 < len(sizes) <= 3 and max(sizes) <= limit


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_children_of_a_fork_answer_and_load():
    cases = [f"openvino:{PHOTOS}", f"onnxruntime:{TWO_STAGES}", "pytorch:bert"]
    subprocess.run(
        [sys.executable, TESTS / "forked.py", "1", *cases],
        env=os.environ | {"TOKENIZERS_PARALLELISM": "true"},
        check=True,
        timeout=300,
    )


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_copy_keeps_its_options_and_needs_no_folder(backend, tmp_path):
    place = shutil.copytree(TWO_STAGES, tmp_path / "model")
    model = lissom.load(place, runtime=backend, device="cpu", effort=0, batch_size=1, labels=list("vwxyz"))
    shutil.rmtree(place)
    twin = pickle.loads(pickle.dumps(model))
    assert (twin.runtime, twin.workload, twin.labels) == (model.runtime, model.workload, list("vwxyz"))
    assert twin.runner.effort == 0
    assert_close(twin.predict(photos(3)), model.predict(photos(3)))


@pytest.mark.parametrize("family", ["timm-swin", "dinov2", "clip", "bert"])
def test_an_upstream_model_can_be_copied(family):
    upstream = toys.upstream(family)
    model, inputs = lissom.load(upstream, device="cpu", **stated(family)), toys.inputs_for(upstream, 2)
    expected = model(**inputs)
    for twin in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert_close(twin(**inputs), expected)
        assert_close(convert(twin.source.anatomy)(**inputs).detach(), expected)


def stated(family):
    if family in toys.TEXT_FAMILIES:
        return {"tokenizer": toys.tokenizer()}
    return {"mean": [0.5] * 3, "std": [0.5] * 3}


def test_a_spawned_process_answers():
    model, texts = lissom.load(TEXT, device="cpu", runtime="onnxruntime", max_length=8), ["w1 w2", "w3"]
    expected = model.predict(texts)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert_close(pool.submit(model.predict, texts).result(200), expected)


def test_loading_a_loaded_model_honours_the_options(tmp_path):
    place = shutil.copytree(TWO_STAGES, tmp_path / "model")
    model = lissom.load(place, runtime="onnxruntime", device="cpu", effort=0, labels=list("vwxyz"))
    shutil.rmtree(place)
    other = lissom.load(model, runtime="pytorch", threads=1, batch_size=3)
    assert other.runtime.startswith("PyTorch") and other.workload == Workload(3, 1, "cpu")
    assert (other.runner.effort, other.labels) == (0, list("vwxyz"))
    assert model.runtime.startswith("ONNX Runtime") and lissom.load(model).runner is model.runner
    assert lissom.load(other, batch_size=2).engine == other.engine
    upstream = lissom.load(toys.upstream("bert"), device="cpu", **stated("bert"))
    assert lissom.load(upstream, batch_size=3).workload.batch_size == 3
    for loaded, options in (
        (upstream, {"runtime": "openvino"}),
        (model, {"device": "cuda:99"}),
        (model, {"batch_size": 0}),
        (TEXT, {"batch_size": 0}),
    ):
        with pytest.raises(lissom.OptionError):
            lissom.load(loaded, **options)


@pytest.mark.parametrize("option", ["revision", "arch", "weights_key", "tokenizer"])
def test_an_option_for_reading_the_original_is_refused_later(option):
    for model in (TEXT, lissom.load(TEXT, runtime="onnxruntime", device="cpu")):
        with pytest.raises(lissom.OptionError, match=f"`{option}`"):
            lissom.load(model, **{option: "other"})
    with pytest.raises(lissom.OptionError, match=f"`{option}`"):
        lissom.slim(TEXT, toys.sentences(400), quiet=True, **{option: "other"})


def test_load_warns_of_what_the_loader_chose(monkeypatch):
    real = Loader.load
    monkeypatch.setattr(Loader, "load", lambda *given: replace(real(*given), notes=("took model_ema",)))
    with pytest.warns(UserWarning, match="took model_ema"):
        lissom.load(toys.upstream("bert"), **stated("bert"))


@pytest.mark.parametrize("available", [False, True])
def test_a_gpu_that_cannot_start_is_passed_over(available, monkeypatch):
    """It counts as available in the child of a fork."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: available)
    monkeypatch.setattr(torch.cuda, "get_device_name", Mock(side_effect=RuntimeError("driver too old")))
    assert machine.__wrapped__("cuda")["gpus"] == []
    if not available:
        assert lissom.load(GRAPH, runtime="onnxruntime").workload.device == Workload.of().device == "cpu"
        with pytest.raises(lissom.OptionError):
            Workload.of(device="cuda")


@pytest.mark.skipif(sys.platform != "linux", reason="needs cgroups")
@pytest.mark.parametrize(
    "files",
    [
        {"cpu.max": "100000 100000"},
        {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"},
        {},
    ],
)
def test_the_default_threads_keep_to_a_quota_or_an_affinity(files, monkeypatch, tmp_path):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)

    def redirected(real):
        return lambda path, *rest, **named: real(
            str(path).replace("/sys/fs/cgroup", str(tmp_path)), *rest, **named
        )

    with monkeypatch.context() as patch:
        patch.setattr("builtins.open", redirected(open))
        patch.setattr(os.path, "exists", redirected(os.path.exists))
        patch.setattr(torch, "get_num_threads", lambda: 64)
        patch.setattr(os, "cpu_count", lambda: 64)
        patch.setattr(os, "sched_getaffinity", lambda _: range(64 if files else 1))
        assert (Workload.of(device="cpu").threads, Workload.of(None, 4, "cpu").threads) == (1, 4)


def test_a_cuda_graph_keeps_within_a_table_of_510_positions(monkeypatch):
    for name in ("graph_pool_handle", "CUDAGraph", "Stream", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, Mock())
    for name in ("device", "stream", "graph"):
        monkeypatch.setattr(torch.cuda, name, lambda *_, **__: nullcontext())
    config = toys.upstream("bert").config
    config.max_position_embeddings = 510
    upstream = toys.shaken(type(toys.upstream("bert"))(config))
    model, inputs, calls = convert(anatomy_of(upstream)), toys.inputs_for(upstream, 2, length=510), []
    model.register_forward_hook(lambda _, __, named, output: calls.append((named, output)), with_kwargs=True)
    # A replay writes what the recorded inputs now give into the recorded output.
    torch.cuda.CUDAGraph().replay = lambda: calls[-1][1].copy_(model.forward(**calls[-1][0]))
    outputs = cuda.Session(model, Workload(2, 1, "cuda"), compiled=False)(inputs)
    assert_close(outputs, upstream(**inputs).logits.detach())
