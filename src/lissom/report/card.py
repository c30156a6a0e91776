"""The model card of an export."""

import json
import re
from collections.abc import Iterable

from lissom.data.images import ImagePreprocessing
from lissom.data.texts import TextPreprocessing
from lissom.models.interface import Interface
from lissom.report.text import printable

_PIPELINE = """\
from optimum.onnxruntime import ORTModelFor{head}Classification
from transformers import Auto{reader}, pipeline

model = ORTModelFor{head}Classification.from_pretrained(FOLDER, subfolder="onnx")
classify = pipeline("{task}", model=model, {argument}=Auto{reader}.from_pretrained(FOLDER))
print(classify({given}))"""
_SENTENCES = """\
from sentence_transformers import {kind}

model = {kind}(FOLDER, backend="onnx")
print(model.{call})"""
_ALONE = """\
import numpy as np
import onnxruntime

session = onnxruntime.InferenceSession(f"{{FOLDER}}/onnx/model.onnx")
print(session.run(None, {{{inputs}}})[-1])"""


def _plain(text: object) -> str:
    """So that Markdown shows it as it is."""
    return re.sub(r"[\\`*_\[\]<>|&#!~]", r"\\\g<0>", printable(text))


def _alone(model: Interface) -> str:
    if isinstance(takes := model.preprocessing, TextPreprocessing):
        return _ALONE.format(
            inputs=", ".join(f'"{name}": np.ones((1, 4), "int64")' for name in takes.input_names)
        )
    shape = (takes.channels, *takes.size) if isinstance(takes, ImagePreprocessing) else takes.shape
    dtype = getattr(takes, "dtype", "float32")
    return _ALONE.format(inputs=f'"pixel_values": np.zeros({(1, *shape)}, "{dtype}")')


def _usage(model: Interface, from_raw: bool) -> tuple[str, str, str]:
    """The Hub's name for its task, what to install, and a program."""
    takes, optimum = model.preprocessing, "optimum-onnx[onnxruntime]"
    if not isinstance(takes, TextPreprocessing):
        task = "image-classification" if model.classes else "image-feature-extraction"
        if not (from_raw and model.task in ("classes", "multi-label")):
            return task, "onnxruntime", _alone(model)
        names = {"head": "Image", "reader": "ImageProcessor", "argument": "image_processor"}
        return task, f"{optimum} pillow", _PIPELINE.format(**names, task=task, given='"photo.png"')
    if not from_raw:
        return "text-classification" if model.classes else "feature-extraction", "onnxruntime", _alone(model)
    sentences, text = (
        "sentence-transformers[onnx]",
        json.dumps(takes.prompt + "A text.").replace("`", r"\x60"),
    )
    if model.task == "embedding":
        call = 'encode(["A text."])'
        return "sentence-similarity", sentences, _SENTENCES.format(kind="SentenceTransformer", call=call)
    if takes.pairs == "expected":
        call = f'predict([({text}, "A second text.")])'
        return "text-ranking", sentences, _SENTENCES.format(kind="CrossEncoder", call=call)
    head, task, options = "Sequence", "text-classification", "truncation=True"
    if model.task == "entities":
        # With no stride, the pipeline would leave the end of a long text unread.
        head, task = "Token", "token-classification"
        options = f'aggregation_strategy="simple", stride={takes.max_length // 4}'
    names = {"head": head, "reader": "Tokenizer", "argument": "tokenizer"}
    return task, optimum, _PIPELINE.format(**names, task=task, given=f"{text}, {options}")


def card(
    model: Interface,
    origin: str | None,
    students: Iterable[str],
    facts: list[tuple[str, str]],
    from_raw: bool,
) -> str:
    """`origin` is the original's name on the Hub. Unless `from_raw`, the folder only takes tensors."""
    task, packages, program = _usage(model, from_raw)
    install = " ".join(f'"{name}"' if "[" in name else name for name in packages.split())
    lines = [
        "---",
        f"pipeline_tag: {task}",
        *[f"base_model: {json.dumps(origin)}"] * bool(origin),
        "tags: [onnx, lissom]",
        "---",
        "",
        f"# A faster {_plain(origin or 'model')}",
        "",
        "Made by lissom for one kind of data, where it answers nearly as the original does.",
        "",
        "## Use",
        "",
        f"After `pip install {install}`, with this folder's path or name as `FOLDER`:",
        "",
        f"```python\n{program}\n```",
        "",
        f"Preprocessing: {_plain(model.preprocessing)}."
        + " No stock processor or tokenizer does that, so give it tensors." * (not from_raw),
        "`lissom.load(FOLDER)` opens it too, on the fastest runtime that it finds.",
        "",
    ]
    if facts:
        rows = (f"| {_plain(title)} | {_plain(value)} |" for title, value in facts)
        lines += ["## Measured", "", "| | |", "|---|---|", *rows, ""]
    credits = [f"{origin or 'The original model'}, whose licence still applies", *students]
    return "\n".join([*lines, "## Credits", "", *(f"- {_plain(credit)}" for credit in credits), ""])
