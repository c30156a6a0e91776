import numpy as np
import pytest
import torch
import toys

import lissom
from lissom.compress.token_reduction import Schedule, methods, reduce_tokens, skip_unused
from lissom.models.convert import anatomy_of, convert
from lissom.runtime.backends import Runtime
from lissom.runtime.probe import relative_error
from lissom.runtime.program import Program
from lissom.runtime.saving import write_model
from lissom.runtime.workload import Workload

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("family", toys.FAMILIES)
def test_a_graph_gives_the_cpus_answers_at_any_batch_size(family):
    upstream = toys.upstream(family)
    model = convert(anatomy_of(upstream))
    for method in methods(model.spec)[:1]:
        model = reduce_tokens(model, Schedule(1.0, method))
    model = skip_unused(model)
    program = Program(model, toys.inputs_for(upstream, 2))
    runner = program.start(Runtime("pytorch", "fp32", launch="CUDA graph"), Workload.of(4, 1, "cuda"))
    # Long texts come first, so that what they leave in the graph's inputs would show.
    for count, length in ((4, 30), (9, 18), (1, 5), (3, 40)):
        inputs = toys.inputs_for(upstream, count, seed=count, length=length)
        with torch.inference_mode(count == 4):
            torch.testing.assert_close(runner(inputs).cpu(), model(**inputs), atol=1e-3, rtol=1e-3)


def test_an_answer_outlives_the_next_call():
    model, inputs = toys.encoder(), toys.inputs_for(toys.upstream("timm-vit"), 8)["pixel_values"]
    runtime = Runtime("pytorch", "fp16", launch="compiled CUDA graph")
    runner = Program(model, {}).start(runtime, Workload.of(4, 1, "cuda"))
    answers = [runner({"pixel_values": half}) for half in inputs.split(4)]
    assert relative_error(torch.cat(answers).cpu(), model(inputs).detach()) < 0.01


def test_a_model_slimmed_on_a_gpu_gives_the_same_answers_on_a_cpu(toy, photos, unseen, tmp_path):
    result = lissom.slim(
        toy, photos, out=tmp_path / "out", device="cuda", batch_size=64, max_drop=3, quiet=True
    )
    assert "CUDA graph" in result.model.runtime
    on_gpu, on_cpu = (
        lissom.load(tmp_path / "out", device=device).predict(unseen) for device in ("cuda", "cpu")
    )
    assert (on_gpu.argmax(1) == on_cpu.argmax(1)).mean() > 0.98


def test_naming_a_runtime_for_cpus_chooses_the_cpu(tmp_path):
    write_model(tmp_path, toys.as_model(toys.encoder()))
    assert lissom.load(tmp_path).workload.device == "cuda"
    assert lissom.load(tmp_path, runtime="onnxruntime").workload.device == "cpu"


def test_a_text_model_slimmed_on_a_gpu_gives_the_same_answers_on_a_cpu(tmp_path):
    model, texts = toys.upstream("mpnet-embedder").body, toys.sentences(400)
    lissom.slim(model, texts, out=tmp_path / "out", tokenizer=toys.tokenizer(), device="cuda", quiet=True)
    on_gpu, on_cpu = (
        lissom.load(tmp_path / "out", device=device).predict(texts) for device in ("cuda", "cpu")
    )
    assert np.median(np.linalg.norm(on_gpu - on_cpu, axis=1) / np.linalg.norm(on_cpu, axis=1)) < 0.05
