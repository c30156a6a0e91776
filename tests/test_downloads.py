"""Models by name, from a Hub on this machine that can fail."""

import hashlib
import http.server
import json
import shutil
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub as hub
import peft
import pytest
import torch
import toys
import transformers as hf
from safetensors.torch import load_file
from test_text import TEXTS, saved, sentence_model
from test_upstream import close, converted, edit, logits, with_lora

import lissom
from lissom.models.language import LanguageModel

COMMIT = "c" * 40


@pytest.fixture
def served(tmp_path, monkeypatch):
    """Serves each folder in `served.root` as "org/<folder>". Like a mirror, it gives no reason for a 404."""
    state = SimpleNamespace(root=tmp_path / "hub", slow=None, lists=True)

    class Hub(http.server.BaseHTTPRequestHandler):
        def content(self):
            _, name, *rest = self.path.partition("?")[0].removeprefix("/api/models")[1:].split("/")
            folder = state.root / name
            if rest[:1] == ["resolve"]:
                if rest[-1] == state.slow:
                    time.sleep(0.6)
                file = folder.joinpath(*rest[2:])
                return file.read_bytes() if file.is_file() else None
            files = [
                {
                    "type": "file",
                    "path": str(file.relative_to(folder)),
                    "size": file.stat().st_size,
                    "oid": COMMIT,
                }
                for file in folder.rglob("*.*")
            ]
            answer = files if rest[:1] == ["tree"] else {"id": f"org/{name}", "sha": COMMIT}
            return json.dumps(answer).encode() if state.lists else None

        def do_HEAD(self):
            content = self.content()
            self.send_response(404 if content is None else 200)
            self.send_header("Content-Length", len(content or b""))
            if content is not None:
                self.send_header("X-Repo-Commit", COMMIT)
                self.send_header("ETag", hashlib.sha1(content).hexdigest())
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD() or b"")

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(hub.constants, "ENDPOINT", address)
        monkeypatch.setattr(hub.hf_api.api, "endpoint", address)
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        state.stop = lambda: (server.shutdown(), server.server_close())
        yield state
        server.shutdown()


@pytest.mark.parametrize("lists", [True, False])
def test_an_embedder_without_an_optional_file_loads_online_and_from_the_cache(lists, served, tmp_path):
    (reference := sentence_model(tmp_path, dense=True)).save(str(served.root / "e5"), create_model_card=False)
    (served.root / "e5/config_sentence_transformers.json").unlink()
    served.lists = lists
    close(converted("org/e5"), reference.encode(TEXTS))
    served.stop()
    close(converted("org/e5"), reference.encode(TEXTS))


def test_a_model_that_was_loaded_by_name_keeps_its_tokenizer_and_pooling(served, tmp_path):
    (reference := sentence_model(tmp_path, dense=True)).save(
        str(served.root / "mini"), create_model_card=False
    )
    close(converted(hf.AutoModel.from_pretrained("org/mini")), reference.encode(TEXTS))


@pytest.mark.parametrize("lists", [True, False])
def test_a_timeout_is_not_taken_for_a_missing_file(lists, served, monkeypatch):
    folder = saved(model := toys.upstream("bert"), served.root / "cased")
    edit(folder / "tokenizer_config.json", do_lower_case=False)
    served.lists, served.slow = lists, "tokenizer_config.json"
    monkeypatch.setattr(hub.constants, "HF_HUB_ETAG_TIMEOUT", 0.3)
    close(converted("org/cased"), logits(model, hf.AutoTokenizer.from_pretrained(folder)))


def test_a_loaded_model_is_not_given_another_commits_tokenizer(served):
    saved(toys.upstream("bert"), served.root / "two")
    model = hf.AutoModelForSequenceClassification.from_pretrained("org/two")
    own = hub.snapshot_download("org/two")
    other = shutil.copytree(own, own.replace(COMMIT, "d" * 40))
    edit(Path(other) / "tokenizer_config.json", do_lower_case=False)
    with pytest.raises(lissom.OptionError, match="revision="):
        lissom.load(model)
    close(converted(model, revision=COMMIT), logits(model))


def test_a_listed_file_that_does_not_come_is_an_error(served):
    folder = saved(toys.upstream("bert"), served.root / "cased")
    hub.snapshot_download("org/cased", allow_patterns=["config.json"])
    (folder / "tokenizer_config.json").unlink()
    with pytest.raises(lissom.ModelError, match="cannot be downloaded"):
        lissom.load("org/cased")


def test_an_adapter_by_name_finds_its_base_model(served):
    saved(toys.upstream("bert"), served.root / "base")
    base = hf.AutoModelForSequenceClassification.from_pretrained("org/base")
    (model := with_lora(base, peft.LoraConfig(task_type="SEQ_CLS"))).save_pretrained(served.root / "tuned")
    close(converted("org/tuned"), logits(model))


def shard_as_bin(folder):
    weights = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    files = {name: f"pytorch_model-{index % 2}.bin" for index, name in enumerate(weights)}
    for file in set(files.values()):
        torch.save({name: x for name, x in weights.items() if files[name] == file}, folder / file)
    edit(folder / "pytorch_model.bin.index.json", metadata={}, weight_map=files)


@torch.no_grad()
def test_sharded_weights(served):
    shard_as_bin(saved(model := toys.upstream("bert"), served.root / "bin"))
    model.save_pretrained(served.root / "safe", max_shard_size="50KB")
    for name in ("org/bin", "org/safe"):
        close(converted(name, tokenizer=toys.tokenizer()), logits(model))
    shard_as_bin(toys.saved_decoder("qwen3", served.root / "language"))
    found, ids = LanguageModel.find("org/language").open(torch.float32, "cpu").model, torch.arange(9)[None]
    close(found(ids).logits, toys.decoder("qwen3")(ids).logits)
