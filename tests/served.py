"""In a process of its own, serves and exports a stored folder of each format, and imports nothing heavy."""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np

import lissom

FIXTURES = Path(__file__).parent / "fixtures"
given = json.loads((FIXTURES / "inputs.json").read_text())
inputs = {"text": given["texts"], "photos": [FIXTURES / "photos" / name for name in given["photos"]]}

with tempfile.TemporaryDirectory() as scratch:
    for place in sorted(path.parent for path in FIXTURES.glob("format-*/*/lissom.json")):
        own = inputs["text" if (place / "tokenizer.json").exists() else "photos"]
        expected = json.loads((place.parent / "answers.json").read_text())[place.name]
        exported = place if place.name == "export" else lissom.export(place, Path(scratch) / "export")
        for folder, runtime in ((place, "openvino"), (exported, "onnxruntime")):
            model = lissom.load(folder, runtime=runtime)
            # OpenVINO may run in bf16.
            np.testing.assert_allclose(
                model.predict(own), expected, atol=0.05 if runtime == "onnxruntime" else 0.3
            )
        assert lissom.run(model, own, out=Path(scratch) / "answers.csv")["error"].isna().all()
    assert lissom.load(place, device="cpu").predict(own).shape == np.shape(expected)

assert not (heavy := {"torch", "transformers", "scipy", "matplotlib", "jinja2"} & sys.modules.keys()), heavy
