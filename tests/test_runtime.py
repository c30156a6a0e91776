import json
import shutil
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import toys
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import lissom
from lissom.compress import pruning, quantization
from lissom.compress.graph_quantization import quantise_graph
from lissom.compress.resolution import coarser_grids, lower_resolution
from lissom.compress.token_reduction import Schedule, methods, reduce_tokens, skip_unused
from lissom.models.adapted import Adapted
from lissom.models.convert import anatomy_of, convert
from lissom.models.model import Stage
from lissom.runtime import atomic, backends, cascade_graph, folder
from lissom.runtime.graph import Graph
from lissom.runtime.probe import relative_error
from lissom.runtime.program import Program
from lissom.runtime.saved import read_model
from lissom.runtime.saving import save_and_load, write_model
from lissom.runtime.workload import Workload
from lissom.search.plan import Plan

FIXTURES = Path(__file__).parent / "fixtures"


def random_model(family, seed, int8):
    random, anatomy = np.random.default_rng(seed), anatomy_of(toys.upstream(family))
    model = convert(anatomy.giving_tokens() if anatomy.patches and random.random() < 0.25 else anatomy)
    keep = {
        name: random.permutation(units)[: random.integers(units + 1)]
        for name, units in pruning.widths(model.spec.layers).items()
        if name != "blocks.0.attention"
    }
    grids = coarser_grids(model.spec.stem)
    model = lower_resolution(pruning.cut(model, keep), grids[random.integers(len(grids))])
    if ways := methods(model.spec):
        model = reduce_tokens(
            model, Schedule(random.uniform(0.5, 4), str(random.choice(ways)), int(random.integers(1, 3)))
        )
    return quantization.quantise_for_timing(skip_unused(model)) if int8 else skip_unused(model)


def in_batches(inputs, size):
    """Each is padded only to its own longest text."""
    for start in range(0, 8, size):
        batch = {name: x[start : start + size] for name, x in inputs.items()}
        length = batch["attention_mask"].sum(1).max() if "attention_mask" in batch else None
        yield {name: x[:, :length] for name, x in batch.items()}


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("family", toys.FAMILIES)
@settings(max_examples=2, derandomize=True, deadline=None, database=None, phases=[Phase.generate])
@given(seed=st.integers(0, 10**6))
def test_random_plans_survive_saving_and_export_with_any_batch_mates(family, int8, seed):
    model = random_model(family, [seed, int8, *family.encode()], int8)
    inputs = toys.inputs_for(model, 8)
    expected = model(**inputs).detach()
    with tempfile.TemporaryDirectory() as place:
        write_model(Path(place), toys.as_model(model))
        saved = read_model(Path(place))
        session = onnxruntime.InferenceSession(Path(place) / "model.onnx")
    assert saved.stages[0].module.spec == model.spec and saved.stages[0].module.kept == model.kept
    assert torch.equal(saved.stages[0].module(**inputs), expected)
    assert_alike_in_any_batch(saved, session, inputs, expected, int8)


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("family", toys.OTHER_FAMILIES)
def test_a_model_with_no_anatomy_survives_saving_and_export_with_any_batch_mates(family, int8, tmp_path):
    like = toys.encoder("timm-vit" if family == "convnext" else "bert")
    module = Adapted(toys.upstream(family))
    inputs = toys.inputs_for(like, 8)
    exact = expected = module(**inputs).detach()
    if int8:
        module = Graph(quantise_graph(Program(module, inputs).onnx, [inputs]), True, module)
        expected = module(**inputs)
        assert 1e-4 < relative_error(expected, exact) < 0.1
    write_model(tmp_path, toys.as_model(like).with_module(module))
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert_alike_in_any_batch(read_model(tmp_path), session, inputs, expected, int8)


def assert_alike_in_any_batch(saved, session, inputs, expected, int8):

    def onnx_alone(batch):
        return torch.tensor(session.run(None, {name: x.numpy() for name, x in batch.items()})[0])

    openvino = saved.stages[0].start(
        backends.Runtime("openvino", "fp32", split=True), Workload.of(8, 2, "cpu")
    )
    for run in (onnx_alone, openvino, lambda batch: saved.stages[0].module(**batch).detach()):
        for size in (1, 3, 8):
            outputs = backends.run_all(run, in_batches(inputs, size))
            # In int8 a value on the edge between two codes may round either way.
            assert relative_error(outputs, expected) < (0.02 if int8 else 1e-4)
            assert int8 or (outputs - expected).abs().max() < 1e-3


@pytest.mark.parametrize("runtime", ["openvino", "onnxruntime", "pytorch"])
def test_an_answer_does_not_depend_on_batch_mates(runtime, slimmed, unseen):
    model = lissom.load(slimmed, runtime=runtime, device="cpu")
    paths = sorted(unseen.rglob("*.png"))[::12]
    together, alone = model.predict(paths), np.concatenate([model.predict([path]) for path in paths])
    assert relative_error(torch.tensor(alone), torch.tensor(together)) < 0.02
    assert (alone.argmax(1) == together.argmax(1)).all()


def test_a_runtime_that_fails_the_probe_is_not_used(spare, monkeypatch):
    start = backends.Startable.start

    def faulty(program, runtime, workload):
        runner = start(program, runtime, workload)
        return runner if runtime.backend == "pytorch" else lambda batch: runner(batch)[:, ::-1]

    monkeypatch.setattr(backends.Startable, "start", faulty)
    assert lissom.load(spare).runtime.startswith("PyTorch")
    outcomes = lissom.tune(spare, device="cpu").set_index("runtime")["outcome"]
    assert all(
        ("off by" in outcome) != runtime.startswith("PyTorch") for runtime, outcome in outcomes.items()
    )


def test_the_tuned_runtime_is_trusted_only_on_its_own_machine(spare, monkeypatch):
    tuning = replace(folder.read_tuning(spare), runtime=backends.PYTORCH, later=())
    started, start = [], backends.Startable.start
    monkeypatch.setattr(backends.Startable, "start", lambda *args: started.append(args[1]) or start(*args))
    folder.write_tuning(spare, tuning)
    stages = len(read_model(spare).usual_stages)
    assert lissom.load(spare).runtime == "PyTorch fp32" and len(started) == stages
    started.clear()
    folder.write_tuning(spare, replace(tuning, machine={"cpu": "another"}))
    lissom.load(spare, device="cpu")
    runtimes = [one for one in backends.available(Workload.of(device="cpu")) if one.backend != "pytorch"]
    assert started[: len(runtimes)] == runtimes


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda at: (at / "model.onnx").write_bytes((at / "model.onnx").read_bytes()[:-9]),
            "model.onnx was cut short",
        ),
        (lambda at: (at / "model.safetensors").unlink(), "model.safetensors"),
        (lambda at: (at / "lissom.json").write_text("{"), "damaged"),
        (lambda at: edit(at / "lissom.json", lambda c: c.update(format=99)), "upgrade lissom"),
        (
            lambda at: edit(
                at / "lissom.json", lambda c: c["stages"][0]["spec"]["layers"][0].update(width=7)
            ),
            "damaged",
        ),
        (lambda at: edit(at / "lissom.json", lambda c: c["labels"]["names"].pop()), "damaged"),
        (lambda at: edit(at / "lissom.json", lambda c: c["labels"]["names"].reverse()), "was edited"),
        (
            lambda at: edit(at / "lissom.json", lambda c: c["preprocessing"].update(mean=[0, 0, 0])),
            "was edited",
        ),
    ],
)
def test_a_damaged_folder_is_refused_with_the_cause(damage, message, spare):
    damage(spare)
    with pytest.raises(lissom.ModelError, match=message):
        lissom.load(spare)


@pytest.mark.parametrize(
    ("number", "kind"),
    [
        *((number, "photos") for number in (1, 2, 3, 4)),
        (1, "text"),
        (4, "text"),
        (4, "guarded"),
        (5, "text"),
        (6, "text"),
        (6, "export"),
    ],
)
def test_each_format_still_gives_the_same_answers(number, kind):
    stored = FIXTURES / f"format-{number}"
    photos = [toys.stripes(name, np.random.default_rng(0)) for name in toys.CLASSES]
    model = lissom.load(stored / kind, runtime="onnxruntime", device="cpu")
    expected = json.loads((stored / "answers.json").read_text())[kind]
    np.testing.assert_allclose(
        model.predict(toys.sentences(5) if model.is_text else photos), expected, atol=0.05
    )


def test_an_older_plan_becomes_the_same_steps():
    plan = Plan.from_json(json.loads((FIXTURES / "format-3" / "plan.json").read_text()))
    assert plan.thresholds == (pytest.approx(2.5695, abs=1e-4),) and plan.inputs == 1400
    assert [[step.taken for step in steps[1::2]] for steps in plan.stages] == [[58, 66], [2, 23]]
    assert [steps[-2].shape.grid for steps in plan.stages] == [(9, 9), (14, 14)]
    assert Plan.from_json(json.loads(json.dumps(plan.to_json()))) == plan


def test_each_stage_starts_on_the_runtime_that_was_recorded_for_it(tmp_path):
    model = replace(toys.as_model(toys.encoder()), earlier=(Stage(toys.encoder("timm-deit3"), 1e9),))
    write_model(tmp_path, model)
    lissom.tune(tmp_path, device="cpu")
    tuning = folder.read_tuning(tmp_path)
    assert len(tuning.later) == 1
    folder.write_tuning(tmp_path, replace(tuning, runtime=backends.PYTORCH, later=(backends.ONNX_RUNTIME,)))
    loaded = lissom.load(tmp_path)
    assert loaded.runtime == lissom.load(loaded, batch_size=2).runtime == "PyTorch fp32, ONNX Runtime fp32"


@pytest.mark.parametrize("number", [3, 4])
def test_a_folder_opens_without_the_name_of_its_original(number, tmp_path):
    place = shutil.copytree(FIXTURES / f"format-{number}" / "photos", tmp_path / "model")
    edit(place / "lissom.json", lambda content: content["provenance"].pop("model", None))
    assert read_model(place).classes


def test_a_graph_that_is_wrong_as_a_whole_is_not_returned(tmp_path, monkeypatch):
    model, joined = toys.as_model(toys.encoder()), cascade_graph.joined
    earlier = (Stage(toys.encoder("timm-deit3"), 1e9),)
    monkeypatch.setattr(cascade_graph, "joined", lambda graphs, _, *rest: joined(graphs, [0], *rest))
    with pytest.raises(lissom.ModelError, match="on the exported model, ONNX Runtime is off"):
        save_and_load(tmp_path, replace(model, earlier=earlier), Workload.of(device="cpu"), {})


def test_only_lissoms_own_folder_is_replaced(result, spare, tmp_path):
    assert result.save(spare) == spare and not list(tmp_path.glob("*lissom-*"))
    (spare / "notes.txt").write_text("mine")
    (theirs := tmp_path / "theirs").mkdir()
    (theirs / "model.onnx").write_text("mine")
    for target in (spare, theirs, spare / "notes.txt", spare / "notes.txt" / "below"):
        with pytest.raises(lissom.OutputError):
            result.save(target)
    assert (spare / "notes.txt").read_text() == (theirs / "model.onnx").read_text() == "mine"


def test_a_failed_write_leaves_the_earlier_result(spare, tmp_path):
    with (
        pytest.raises(lissom.OutputError, match="No space"),
        atomic.new_folder(spare, partial(folder.own_files, "slimmed model")) as new,
    ):
        (new / "lissom.json").write_text("half")
        raise OSError(28, "No space left on device")
    assert list(tmp_path.iterdir()) == [spare] and read_model(spare).classes


def test_a_tensor_of_the_wrong_shape_is_refused(result):
    with pytest.raises(lissom.DataError, match=r"\(batch, 3, 48, 48\)"):
        result.model(pixel_values=torch.zeros(1, 3, 32, 32))


@pytest.mark.parametrize("family", ["timm-vit", "dinov2", "swin"])
def test_a_slimmed_model_of_photos_compiles_as_one_graph(family):
    model = random_model(family, 1, int8=False)
    inputs = toys.inputs_for(model, 2)
    with torch.no_grad():
        compiled = torch.compile(model, backend="eager", dynamic=False, fullgraph=True)
        torch.testing.assert_close(compiled(**inputs), model(**inputs))
