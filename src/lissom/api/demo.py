"""`demo`: a real run, on text that every machine has."""

import ast
import re
import sysconfig
import warnings
from pathlib import Path

from lissom.api.load import PathLike
from lissom.api.slim import SlimResult, slim

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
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


def demo(out: PathLike = "lissom-demo") -> SlimResult:
    """Slims a sentence embedder on the standard library's docstrings, and saves it in `out`."""
    return slim(MODEL, docstring_summaries(), out=out, minutes=4.5)
