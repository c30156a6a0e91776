"""`export`: a folder that the ecosystem's own loaders open."""

import json
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from lissom.api.load import PathLike
from lissom.api.outputs import Inputs, checked_folder
from lissom.errors import ModelError
from lissom.report import text
from lissom.report.card import card
from lissom.results import DistillSummary, EncoderSummary, Summary, public_name
from lissom.runtime import atomic, folder, stock_graph, writing
from lissom.runtime.saved import SavedModel, read_model
from lissom.runtime.stock_files import PROCESSOR, stock_files

_SUMMARIES: dict[str, type[Summary]] = {"slimmed model": EncoderSummary, "student": DistillSummary}


def export(directory: PathLike, out: PathLike) -> Path:
    """Writes a model that `slim` or `distill` saved in `directory` to the folder `out`, and returns that.

    Optimum, sentence-transformers, fastembed, transformers.js and ONNX Runtime open it, and so does `load`.
    """
    source = Path(directory).expanduser()
    target = checked_folder(out, "export", Inputs.of([source], []))
    if not folder.holds_model(source) and (source / "config.json").is_file():
        raise ModelError(f"{source} is a stock checkpoint, which needs no export; deploy it as it is")
    if (saved := read_model(source)).stages[0].exported:
        raise ModelError(f"{source} is an export already; deploy it as it is")
    # An older folder may name a path.
    made = saved.manifest.provenance
    name = public_name(str(made.get("model")), made.get("revision"))
    provenance = {key: made[key] for key in ("revision", "students", "versions") if key in made}
    facts, files = _facts(source), stock_files(saved)
    with atomic.new_folder(target, partial(folder.own_files, "export")) as place:
        _write_model(place, saved, provenance | {"model": name})
        for path, content in files.items():
            (place / path).parent.mkdir(exist_ok=True)
            folder.write_json(place / path, content)
        from_raw = not files.keys().isdisjoint([PROCESSOR, folder.TOKENIZER_SETTINGS])
        origin = name if name == made.get("model") and made.get("revision") else None
        written = card(saved, origin, made.get("students", ()), facts, from_raw)
        (place / "README.md").write_text(written, "utf-8")
        if tuning := folder.read_tuning(source):
            folder.write_tuning(place, tuning)
        folder.write_summary(place, "export", {"measured": facts})
    return target


def _write_model(place: Path, saved: SavedModel, provenance: dict[str, object]) -> None:
    manifest, stages = replace(saved.manifest, plan={}, provenance=provenance), saved.stages
    name, data = folder.EXPORTED_GRAPH, folder.EXPORTED_WEIGHTS
    graphs = [(one.onnx, writing.Home(data, f"stages.{at}.")) for at, one in enumerate(stages)]
    probes, pieces = [one.probe for one in stages], [one.pieces for one in stages]
    files = {data: writing.small_tensors(saved.seeds, probes, pieces, saved.detector)}
    finish = partial(stock_graph.stock, signature=saved.signature, is_text=saved.is_text)
    writing.write_graph(place, name, manifest, saved.detector, graphs, files, finish)
    writing.write_manifest(place, manifest, [name, data])


def _facts(source: Path) -> list[tuple[str, str]]:
    """None if the summary was deleted, or is from a release that stated less."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        content = json.loads((source / folder.SUMMARY).read_bytes())
        summary = folder.parse(_SUMMARIES[content["kind"]], content).without_examples()
        rows = [row for row in text.headline(summary) if row[0] not in ("Student", "Preprocessing")]
        return [*rows, ("Machine", summary.speed.machine)] if isinstance(summary, EncoderSummary) else rows
    return []
