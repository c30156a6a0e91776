"""What users wait for besides the model: starting, loading, decoding, and ten times the inputs.

It takes the models that speed.py left in --out, and needs those of `dogs` and `stsb`.

python benchmarks/serving.py DATA [CASE ...]
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import harness

# isort: split
import numpy as np
import pandas as pd
from cases import CASES
from PIL import Image

import lissom
from lissom.data.pool import decode

FIRST_ANSWER = """
import sys, lissom
model = lissom.load(sys.argv[1])
text = ("a query", "a text") if getattr(model.preprocessing, "pairs", "") == "expected" else "a fine film"
(model.entities if model.task == "entities" else model.predict)([text if model.is_text else sys.argv[2]])
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def seconds(work: Callable[[], object], repeats: int = 3) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return float(np.median(times))


def python(*words: object) -> str:
    return subprocess.run(
        [sys.executable, "-c", *map(str, words)], capture_output=True, text=True, check=True
    ).stdout


def starting(data: Path, out: Path) -> None:
    print(f"import lissom: {seconds(lambda: python('import lissom'), 7):.2f} s")
    print(
        f"lissom --help: {seconds(lambda: python('from lissom.cli import main; main()', '--help'), 7):.2f} s"
    )
    photo = min((data / "dogs" / "test").rglob("*.jpg"))
    for name in (name for name in CASES if (out / name).is_dir()):
        first = partial(python, FIRST_ANSWER, out / name, photo)
        print(
            f"{name}: {int(first()) / 1000:.0f} MB, and a first answer in {seconds(first, 5):.2f} s",
            flush=True,
        )


def _throughput(title: str, folder: Path, inputs: list) -> None:
    model = lissom.load(folder)
    own, examples = model.preprocessing, model.examples_of(inputs)
    prepared = list(decode(examples, own, model.workload.threads))
    batches = [own.collate(prepared[start : start + 8]) for start in range(0, len(inputs), 8)]
    ways = {
        "model": lambda: [model(**batch) for batch in batches],
        "decoder": lambda: list(decode(examples, own, model.workload.threads)),
        "predict": lambda: model.predict(inputs),
        "run": lambda: lissom.run(model, inputs),
    }
    times = pd.DataFrame({name: seconds(way, 1) for name, way in ways.items()} for _ in range(3)).median()
    limit = times[["model", "decoder"]].max()
    each = ", ".join(f"{name} {1000 * own / len(inputs):.3g}" for name, own in times.items())
    print(
        f"{title}: {each} ms an input; predict reaches {limit / times['predict']:.0%}, "
        f"run {limit / times['run']:.0%}",
        flush=True,
    )


def throughput(data: Path, out: Path) -> None:
    photos = sorted((data / "dogs" / "test").rglob("*.jpg"))[::3]
    _throughput("dogs, 256 pixels", out / "dogs", photos)
    with tempfile.TemporaryDirectory() as place:
        large = [Path(place) / photo.name for photo in photos[::10][:32]]
        for photo, path in zip(photos[::10], large, strict=False):
            Image.open(photo).resize((4000, 3000)).save(path)
        _throughput("dogs, 12 megapixels", out / "dogs", large)
    _throughput("stsb", out / "stsb", pd.read_csv(data / "stsb" / "test.csv")["sentence1"].tolist())


def growth(data: Path, out: Path) -> None:
    lines, model = (data / CASES["stsb"].train).read_text("utf-8").splitlines(), CASES["stsb"].model
    with tempfile.TemporaryDirectory() as name:
        place = Path(name)
        commands = {
            "run to .npy": (10_000, ["run", out / "stsb", place / "texts.txt", "-o", place / "vectors.npy"]),
            "run to CSV": (3000, ["run", out / "stsb", place / "texts.txt", "-o", place / "vectors.csv"]),
            "inspect": (300, ["inspect", model, place / "texts.txt", "--quiet", "-o", place / "seen"]),
            "distill": (
                300,
                [
                    "distill",
                    model,
                    out / "stsb",
                    place / "texts.txt",
                    "--epochs",
                    1,
                    "--quiet",
                    "-o",
                    place / "student",
                ],
            ),
            "slim": (
                1000,
                ["slim", model, place / "texts.txt", "--levers", "int8", "--quiet", "-o", place / "slimmed"],
            ),
        }
        for title, (count, words) in commands.items():
            for size in (count, 10 * count):
                (place / "texts.txt").write_text("\n".join(np.resize(lines, size)), "utf-8")
                minutes, gigabytes = harness.run(words)
                print(f"{title} on {size:,} texts: {60 * minutes:.1f} s, {gigabytes:.2f} GB", flush=True)


MEASURES = {"starting": starting, "throughput": throughput, "growth": growth}

if __name__ == "__main__":
    harness.main(
        harness.parser(__doc__, MEASURES), MEASURES, lambda name, data, out, reuse: MEASURES[name](data, out)
    )
