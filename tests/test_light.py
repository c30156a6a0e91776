"""Serving without PyTorch, to many callers."""

import http.client
import json
import os
import socket
import subprocess
import sys
import threading
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openvino
import pandas as pd
import pytest
import torch
import toys

import lissom
from lissom.data.images import ImagePreprocessing
from lissom.runtime.probe import inputs_from_seeds

ROOT = Path(__file__).parents[1]
CLASSIFIER, EMBEDDER = ROOT / "tests/fixtures/format-5/text", ROOT / "tests/fixtures/format-6/text"


def test_serving_imports_no_pytorch():
    subprocess.run([sys.executable, ROOT / "tests" / "served.py"], check=True, timeout=600)


def test_the_light_distribution_is_in_step_with_the_full_one():
    full, light = (
        tomllib.loads((ROOT / place / "pyproject.toml").read_text())["project"] for place in ("", "serve")
    )
    assert all(full[key] == light[key] for key in ("version", "requires-python", "scripts"))
    own, all_of = ({one.split(">")[0] for one in project["dependencies"]} for project in (light, full))
    assert own < all_of and own.isdisjoint({"torch", "transformers", "scipy", "pyarrow"})


def test_without_pytorch_the_other_commands_say_what_to_install():
    code = "import sys; sys.modules['torch'] = None; from lissom.cli import main; main()"
    for words in (["slim", "a", "b", "-o", "c"], ["run", "some/model", "a text"]):
        ended = subprocess.run([sys.executable, "-c", code, *words], capture_output=True, text=True)
        assert ended.returncode == 2 and "needs PyTorch" in ended.stderr


def test_the_probes_photos_are_those_that_pytorch_makes():
    seeds = torch.randint(256, (4, 8, 3, 32, 32), generator=torch.manual_seed(0), dtype=torch.uint8)
    for size in ((224, 224), (20, 51)):
        scales = (noise[..., : 4 << level, : 4 << level] / 64 - 2 for level, noise in enumerate(seeds))
        expected = sum(torch.nn.functional.interpolate(one, size, mode="bilinear") for one in scales) / 2
        (pixels,) = inputs_from_seeds(seeds.numpy(), ImagePreprocessing(3, size, size)).values()
        np.testing.assert_allclose(pixels, expected, atol=1e-4)


def test_arrays_give_an_array_and_tensors_a_tensor():
    model, batch = (
        lissom.load(CLASSIFIER),
        toys.tokenizer()(toys.sentences(3), padding=True, return_tensors="np"),
    )
    outputs = model(**batch)
    assert isinstance(outputs, np.ndarray)
    assert torch.equal(model(**{name: torch.tensor(x) for name, x in batch.items()}), torch.tensor(outputs))


def test_two_calls_are_inside_the_runtime_at_once(monkeypatch):
    model, texts = lissom.load(CLASSIFIER, runtime="openvino", threads=1), toys.sentences(2)
    expected, both, infer = (
        [model.predict([text]) for text in texts],
        threading.Barrier(2),
        openvino.InferRequest.infer,
    )

    def together(*given, **named):
        both.wait(30)
        return infer(*given, **named)

    monkeypatch.setattr(openvino.InferRequest, "infer", together)
    with ThreadPoolExecutor(2) as pool:
        np.testing.assert_array_equal([*pool.map(lambda text: model.predict([text]), texts)], expected)


def test_errors_name_keywords_in_python_and_flags_in_a_shell(command):
    with pytest.raises(lissom.OptionError, match=r"^`batch_size` must be"):
        lissom.load(CLASSIFIER, batch_size=0)
    assert "lissom: --batch-size must be" in command("run", CLASSIFIER, "w1", "--batch-size", 0)[2]
    own = "the model's label 'a --b' and x/--c match none; run `lissom tune --threads 2`, or drop "
    assert str(lissom.DataError(own + "--no-labels")) == own + "`no_labels`"


@pytest.mark.parametrize("model", [CLASSIFIER, EMBEDDER], ids=["classifier", "embedder"])
@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet", "frame"])
def test_run_keeps_a_tables_other_columns(model, suffix, tmp_path):
    ids = [2**60 + 1, None, -7]
    table = pd.DataFrame(
        {"id": pd.array(ids, "Int64"), "text": ["w1 w2", "w3", None], "error": ["007", "=x", "a,\nb"]}
    )
    source = table if suffix == "frame" else tmp_path / f"texts.{suffix}"
    if suffix == "jsonl":
        source.write_text(
            "\n".join(map(json.dumps, table.astype(object).where(table.notna(), None).to_dict("records")))
        )
    elif suffix != "frame":
        getattr(table, f"to_{suffix}")(source, index=False)
    lissom.run(model, source, out=tmp_path / "out.csv")
    written = pd.read_csv(tmp_path / "out.csv", dtype=str, keep_default_na=False)
    assert written["id"].tolist() == [str(one or "") for one in ids]
    assert written["input_error"].tolist() == ["007", "'=x", "a,\nb"]
    assert written["error"].astype(bool).tolist() == [False, False, True]
    lissom.run(model, source, out=tmp_path / "out.jsonl")
    assert int(json.loads((tmp_path / "out.jsonl").read_text().splitlines()[0])["id"]) == ids[0]


def test_the_server_answers_under_gunicorn_with_two_workers():
    texts, expected = toys.sentences(12), lissom.load(CLASSIFIER).predict(toys.sentences(12))

    def posted(body):
        connection = http.client.HTTPConnection(*listener.getsockname(), timeout=120)
        connection.request("POST", "/", json.dumps(body))
        return (response := connection.getresponse()).status, json.load(response)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        words = f"-m gunicorn --workers 2 --threads 2 --preload --bind fd://{listener.fileno()} server:app"
        server = subprocess.Popen(
            [sys.executable, *words.split()],
            cwd=ROOT / "examples",
            env=os.environ | {"MODEL": str(CLASSIFIER)},
            pass_fds=[listener.fileno()],
        )
        try:
            with ThreadPoolExecutor(4) as pool:
                answers = [
                    content["outputs"][0] for _, content in pool.map(posted, [[text] for text in texts])
                ]
            assert posted({"text": "w1"})[0] == posted([1])[0] == 400
        finally:
            server.terminate()
            server.wait(60)
    np.testing.assert_allclose(answers, expected, atol=0.1)


def test_ray_data_gives_runs_answers(tmp_path):
    texts = [*toys.sentences(599), None]
    pd.DataFrame({"id": range(600), "text": texts}).to_parquet(source := tmp_path / "texts.parquet")
    subprocess.run(
        [sys.executable, ROOT / "examples" / "embed_with_ray.py", EMBEDDER, source, tmp_path / "out"],
        # The second keeps the cluster on the loopback address.
        env=os.environ | {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"},
        check=True,
        timeout=600,
    )
    found, expected = pd.read_parquet(tmp_path / "out").sort_values("id"), lissom.run(EMBEDDER, source)
    assert found["id"].tolist() == expected["id"].tolist() and found["error"].astype(bool).sum() == 1
    np.testing.assert_allclose(
        np.stack(found["embedding"][:-1]), np.stack(expected["embedding"][:-1]), atol=1e-3
    )
