import json
import os
import socket
import subprocess
import sys

import launched
import pandas as pd
import torch
import toys
from safetensors.torch import load_file

from lissom.compress import pruning
from lissom.compress.distillation import Distill
from lissom.compress.shape import Prune, Shape

# As `accelerate launch` passes them on from a user's configuration. None may change the training.
LAUNCHER_SETTINGS = {
    "ACCELERATE_MIXED_PRECISION": "bf16",
    "ACCELERATE_DYNAMO_BACKEND": "INDUCTOR",
    "ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "4",
}


def test_two_processes_give_one_processs_results(tmp_path, monkeypatch):
    for module in (launched.distillation, launched.decoder_distillation):
        monkeypatch.setattr(module, "has_fast_bf16", module.has_fast_bf16)
    toys.saved_decoder("mixtral", tmp_path / "mixture")
    toys.saved_decoder("gpt2", tmp_path / "dense")
    outline = {"layers": [0, 1, 3], "heads": 4, "neurons": 32, "experts": 0}
    (tmp_path / "language.json").write_text(
        json.dumps({"outline": outline, "tokens": [9000, 900, 900, 900], "steps": 12, "taken": 12, "seed": 0})
    )
    shape = Shape.of(
        pruning.cut(toys.encoder(), {"blocks.1.mlp": range(24), "blocks.2.attention": [0, 1]}).spec
    )
    toys.saved_plan(tmp_path / "encoder.json", (Prune(shape), Distill(8, 8)))
    launched.work(tmp_path, one := tmp_path / "one")

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    subprocess.run(
        [*launch, launched.__file__, tmp_path, two := tmp_path / "two"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | LAUNCHER_SETTINGS,
        check=True,
        timeout=300,
    )

    assert sorted(path.name for path in two.iterdir() if path.is_dir()) == [
        "encoder",
        "inspection",
        "language",
        "student",
    ]
    assert json.loads((two / "student" / "summary.json").read_text())["options"]["processes"] == 2
    assert json.loads((two / "language" / "summary.json").read_text())["plan"]["taken"] == 12
    assert "of the heads" in json.loads((two / "encoder" / "summary.json").read_text())["description"]
    for name in ("student", "language", "encoder"):
        alone, together = (load_file(folder / name / "model.safetensors") for folder in (one, two))
        # A key's bias has no true gradient, so Adam follows its rounding.
        skipped = ("attention.up.bias", "c_attn.bias", "probe.outputs")
        compared = [key for key in alone if not (key.endswith(skipped) or key.startswith("detector."))]
        torch.testing.assert_close(
            *({key: side[key] for key in compared} for side in (alone, together)), atol=1e-5, rtol=0
        )
    for table in ("heads", "experts", "differences", "drivers"):
        pd.testing.assert_frame_equal(
            *(pd.read_csv(folder / "inspection" / f"{table}.csv") for folder in (one, two)), rtol=1e-4
        )
