"""`demo`: a real run, on text that every machine has and a picture that it draws."""

import ast
import re
import sysconfig
import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from lissom.api.inspect import inspect
from lissom.api.load import PathLike
from lissom.api.outputs import Inputs, checked_folder
from lissom.api.result import ModelResult
from lissom.api.slim import slim
from lissom.report import text

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
IMAGE_MODEL = "facebook/dinov2-small"
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


def docstring_summaries() -> list[str]:
    """The first paragraph of each docstring in the standard library. The modules are read, not run."""
    root, summaries = Path(sysconfig.get_path("stdlib")), dict[str, None]()
    for file in sorted([*root.glob("*.py"), *root.glob("*/*.py")]):
        if file.parent.name in ("test", "site-packages", "encodings"):
            continue
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(file.read_bytes())
        for node in ast.walk(tree):
            if isinstance(node, _DOCUMENTED) and (docstring := ast.get_docstring(node)):
                words = re.split(r"\n\s*\n", docstring)[0].split()
                if 4 <= len(words) <= 40:
                    summaries[" ".join(words)] = None
    return list(summaries)


def drawn_picture() -> Image.Image:
    """A house, a tree and the sun."""
    sky = np.linspace((110, 170, 235), (215, 235, 250), 512)[:, None].repeat(512, 1)
    picture = Image.fromarray(sky.astype(np.uint8))
    draw = ImageDraw.Draw(picture)
    draw.ellipse((350, 55, 440, 145), "#ffd23f")
    draw.ellipse((-250, 340, 760, 760), "#6aa84f")
    draw.rectangle((85, 250, 275, 400), "#f3e2c0")
    draw.polygon([(60, 255), (180, 140), (300, 255)], "#b5402e")
    draw.rectangle((200, 310, 245, 400), "#5b3a1e")
    for left in (108, 140):
        for top in (285, 317):
            draw.rectangle((left, top, left + 27, top + 27), "#3d6f9e")
    draw.rectangle((378, 300, 402, 415), "#6b4423")
    for x, y in ((390, 235), (355, 280), (425, 280)):
        draw.circle((x, y), 45, "#2d6a32")
    return picture


def demo(out: PathLike = "lissom-demo") -> ModelResult:
    """Inspects an image model into `out`-inspect and prints that; then slims an embedder into `out`."""
    target = checked_folder(out, "slimmed model", Inputs())
    beside = target.with_name(f"{target.name}-inspect")
    inspection = inspect(IMAGE_MODEL, {"A drawn picture": drawn_picture()}, out=beside)
    print(text.with_report(inspection), end="\n\n", flush=True)
    return slim(EMBEDDER, docstring_summaries(), out=out, minutes=4.3)
