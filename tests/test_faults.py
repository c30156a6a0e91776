"""Kills, rivals, other machines and missing things, each in a process of its own."""

import http.server
import json
import os
import shutil
import struct
import subprocess
import sys
import threading
import time
import zlib

import huggingface_hub as hub
import numpy as np
import pytest
import toys

import lissom
from lissom.data import text_files

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's limits and namespaces")

SAVING = """
import itertools, sys
from pathlib import Path
from lissom.runtime import atomic
for count in itertools.islice(itertools.count(), int(sys.argv[3])):
    with atomic.new_folder(Path(sys.argv[1]), lambda folder: "abc") as new:
        for name in "abc":
            (new / name).write_text(f"{sys.argv[2]} {count} " * 1000)
    print(flush=True)
"""


def python(code, *words, before=(), **settings):
    command = [*before, sys.executable, "-c", code, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=400, **settings)


def is_whole(folder):
    return len({(folder / name).read_text() for name in "abc"}) == 1


def test_a_kill_at_any_moment_leaves_a_whole_result(tmp_path):
    for delay in np.random.default_rng(0).uniform(0, 0.02, 25):
        words = [sys.executable, "-c", SAVING, tmp_path / "out", "run", "1000000"]
        with subprocess.Popen(words, stdout=subprocess.PIPE) as saver:
            saver.stdout.readline()
            time.sleep(delay)
            saver.kill()
        assert is_whole(tmp_path / "out")


def test_two_runs_aimed_at_one_folder_both_end_well(tmp_path):
    savers = [
        subprocess.Popen(
            [sys.executable, "-c", SAVING, tmp_path / "out", name, "100"], stdout=subprocess.DEVNULL
        )
        for name in "xy"
    ]
    assert [saver.wait() for saver in savers] == [0, 0]
    assert is_whole(tmp_path / "out") and [path.name for path in tmp_path.iterdir()] == ["out"]


def test_a_disk_that_fills_up_is_one_line_and_harms_nothing(slimmed, spare, toy, unseen):
    code = (
        "import resource, signal, lissom.cli; signal.signal(signal.SIGXFSZ, signal.SIG_IGN);"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)); lissom.cli.main()"
    )
    ended = python(code, "slim", toy, unseen, "--limit", 12, "--quiet", "-o", spare)
    assert (
        ended.returncode == 2
        and ended.stderr.startswith("lissom: cannot write")
        and ended.stderr.count("\n") == 1
    )
    assert all(file.read_bytes() == (spare / file.name).read_bytes() for file in slimmed.iterdir())


ANSWERS = "import sys, json, lissom; model = lissom.load(sys.argv[1], device='cpu');" + (
    "print(json.dumps([model.runtime, model.predict(sys.argv[2]).argmax(1).tolist()]))"
)


@pytest.mark.parametrize("lacking", ["wide vectors", "openvino", "onnxruntime"])
def test_a_folder_gives_right_answers_on_a_lesser_machine(lacking, slimmed, unseen):
    narrow = {"ONEDNN_MAX_CPU_ISA": "AVX2", "OV_CPU_MAX_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}
    ended = (
        python(ANSWERS, slimmed, unseen, env=os.environ | narrow)
        if lacking == "wide vectors"
        else python(f"import sys; sys.modules[{lacking!r}] = None; {ANSWERS}", slimmed, unseen)
    )
    runtime, answers = json.loads(ended.stdout)
    assert lacking not in runtime.lower().replace(" ", "")
    assert np.mean(answers == lissom.load(slimmed).predict(unseen).argmax(1)) > 0.98


def test_inputs_past_the_limits_are_refused_in_little_time_and_memory(tmp_path):
    def chunk(kind, content):
        return (
            struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))
        )

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 13_200, 13_200, 8, 2, 0, 0, 0))
    (tmp_path / "vast.png").write_bytes(
        b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(bytes(10**6)))
    )
    with (tmp_path / "vast.csv").open("wb") as file:
        file.truncate(text_files.MAX_FILE_BYTES + 1)
    code = """
import resource, sys, time, lissom
from pathlib import Path
from lissom.data import columns, images, tables
used = int(Path("/proc/self/statm").read_text().split()[0]) * 4096
resource.setrlimit(resource.RLIMIT_AS, (used + 2**28,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 5,) * 2)
readers = {"png": images.open_image, "csv": lambda path: tables.read(path, columns.Columns())}
for suffix, read in readers.items():
    try:
        read(Path(f"vast.{suffix}"))
    except lissom.DataError as error:
        print(error)
"""
    ended = python(code, cwd=tmp_path)
    assert ended.returncode == 0 and ended.stdout.count("limit") == 2


def test_too_little_memory_is_one_line(toy, unseen):
    code = (
        "import resource, lissom.cli, lissom.api.compare, lissom.models.loading; from pathlib import Path;"
        "used = int(Path('/proc/self/statm').read_text().split()[0]) * 4096;"
        "resource.setrlimit(resource.RLIMIT_AS, (used + 2**29,) * 2); lissom.cli.main()"
    )
    ended = python(
        code, "compare", toy, toy, "--data", unseen, "--batch-size", 4096, "--device", "cpu", "--quiet"
    )
    assert (
        ended.returncode == 2
        and ended.stderr.startswith("lissom: out of memory")
        and ended.stderr.count("\n") == 1
    )


def test_a_mistyped_or_gated_model_gets_one_useful_line(tmp_path):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound")
            self.end_headers()

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        own = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HOME": str(tmp_path)}
        ended = python(
            EACH_COMMAND, json.dumps([["run", f"some/{name}", "x"] for name in ("gated", "typo")]), env=own
        )
        server.shutdown()
    gated, mistyped = ended.stderr.splitlines()
    assert "is gated" in gated and "check its spelling" in mistyped


EACH_COMMAND = """
import json, sys, lissom.cli
statuses = []
for words in json.loads(sys.argv[1]):
    sys.argv = ["lissom", *words]
    try:
        lissom.cli.main()
    except SystemExit as ending:
        statuses.append(ending.code or 0)
rows = [line.split() for name in ("snmp", "snmp6") for line in open(f"/proc/net/{name}")]
unrouted = int(rows[1][rows[0].index("OutNoRoutes")])
unrouted += sum(int(row[1]) for row in rows if row[0] == "Ip6OutNoRoutes")
print(json.dumps([statuses, unrouted]))
"""


@pytest.fixture
def offline(tmp_path):
    """Runs commands with no network and a bare home.

    Gives their statuses, and the packets that had no route.
    """
    alone = ["unshare", "--map-root-user", "--net"]
    if not shutil.which("unshare") or python("", before=alone).returncode:
        pytest.skip("this machine gives no process a network of its own")
    (tmp_path / "home").mkdir()

    def run(*commands, **settings):
        own = {"HOME": str(tmp_path / "home"), "PATH": os.environ["PATH"], **settings}
        ended = python(EACH_COMMAND, json.dumps(commands, default=str), before=alone, env=own, cwd=tmp_path)
        return *json.loads(ended.stdout.splitlines()[-1]), ended.stderr

    return run


def test_no_command_reaches_for_the_network_or_leaves_an_identifier(offline, toy, tmp_path):
    photos = toys.draw_photos(tmp_path / "photos", dict.fromkeys(toys.CLASSES, 4), seed=0)
    statuses, unrouted, _ = offline(
        ["slim", toy, photos, "-o", "slimmed"],
        ["tune", "slimmed"],
        ["run", "slimmed", photos, f"hf:{photos}"],
        ["compare", toy, "slimmed", "--data", photos],
        ["inspect", toy, photos, "-o", "seen"],
        ["distill", toy, "slimmed", photos, "-o", "student", "--epochs", "1"],
    )
    assert statuses == [0] * 6 and unrouted == 0
    left = {
        path.relative_to(tmp_path / "home").as_posix()
        for path in (tmp_path / "home").rglob("*")
        if path.is_file()
    }
    assert all(
        name.startswith((".cache/matplotlib/", ".cache/fontconfig/", ".cache/huggingface/datasets/"))
        for name in left
    )


def test_with_no_network_a_cached_model_works_and_another_gets_one_line(offline, toy, unseen, tmp_path):
    repository = (
        tmp_path / "cache" / hub.file_download.repo_folder_name(repo_id="some/toy", repo_type="model")
    )
    shutil.copytree(toy, repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    commands = (["run", name, unseen / "level" / "000.png"] for name in ("some/toy", "some/other"))
    statuses, unrouted, errors = offline(
        *commands, HF_HUB_CACHE=str(tmp_path / "cache"), HF_ENDPOINT="http://127.0.0.1:9"
    )
    # That the attempts are counted is what makes the test above mean something.
    assert statuses == [0, 2] and unrouted > 0
    assert errors.count("\n") == 1 and "network" in errors
