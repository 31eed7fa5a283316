"""Downloads, against servers on this machine that work, refuse, stay silent or are not there."""

import hashlib
import json
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlparse

import pytest
import torch
from huggingface_hub import constants
from mmdet.registry import RUNNERS
from transformers import BertConfig, BertModel

from mmground import config_path
from mmground.errors import GroundingError
from mmground.models import HFTextEncoder, hub
from mmground.toolkit.cli import main
from mmground.toolkit.model_zoo.loading import load_config, load_model

NAME, COMMIT = "lab/encoder", "a" * 40
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "red", "Red", "circle"]


class Handler(BaseHTTPRequestHandler):
    """As much of the hub as a download asks for: a listing, and each file with its commit."""

    def do_HEAD(self):
        server, path = self.server, urlparse(self.path).path
        is_listing = path.startswith("/api/")
        server.requests.append(path)
        if server.mode == "silent" or (server.mode == "lists only" and not is_listing):
            server.done.wait()
            return b""
        file, status, body = server.folder / path.rpartition("/")[2], 200, b""
        if server.mode == "forbidden":
            status = 403
        elif is_listing:
            files = [{"rfilename": each.name} for each in server.folder.iterdir()]
            body = json.dumps({"id": NAME, "sha": COMMIT, "siblings": files}).encode()
        elif file.is_file():
            body = file.read_bytes()
        else:
            status = 404
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": COMMIT}
        for key, value in (headers | {"X-Error-Code": "EntryNotFound"} if status == 404 else headers).items():
            self.send_header(key, value)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *args):
        pass


def point_at(monkeypatch, address):
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}")


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A hub with one cased BERT in several shards, and empty caches."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.folder, server.mode, server.requests, server.done = tmp_path / "served", "open", [], threading.Event()
    server.address = f"http://127.0.0.1:{server.server_port}"
    sizes = dict(hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32)
    server.model = BertModel(BertConfig(vocab_size=len(WORDS), max_position_embeddings=64, **sizes))
    server.model.save_pretrained(server.folder, max_shard_size="20KB")
    (server.folder / "vocab.txt").write_text("\n".join(WORDS))
    (server.folder / "tokenizer_config.json").write_text('{"do_lower_case": false}')
    (server.folder / "pytorch_model.bin").write_text("the same weights again")
    point_at(monkeypatch, server.address)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    server.done.set()
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("revision", [None, COMMIT])
def test_a_model_is_downloaded_once_and_then_needs_no_request(server, revision):
    HFTextEncoder(NAME, revision=revision)
    assert not any(path.endswith(".bin") for path in server.requests)
    server.requests.clear()
    encoder = HFTextEncoder(NAME, revision=revision)
    assert hub.commit(NAME, revision) == COMMIT
    assert server.requests == []
    assert encoder.tokenizer(["Red circle"]).ids.tolist() == [[2, 6, 7, 3]]
    assert torch.equal(encoder.model.get_input_embeddings().weight, server.model.get_input_embeddings().weight)


def test_a_tokenizer_without_settings_is_cached_too(server):
    (server.folder / "tokenizer_config.json").unlink()
    HFTextEncoder(NAME)
    server.requests.clear()
    assert HFTextEncoder(NAME).tokenizer(["Red circle"]).ids.tolist() == [[2, 5, 7, 3]]
    assert server.requests == []


@pytest.mark.parametrize("lost", ["model-00002-*", "vocab.txt", "tokenizer_config.json", "config.json"])
def test_an_interrupted_download_is_completed(server, lost):
    snapshot = hub.folder(NAME, None, hub.WEIGHTS, hub.TOKENIZER)
    (file,) = snapshot.glob(lost)
    file.unlink()
    HFTextEncoder(NAME)
    assert file.read_bytes() == (server.folder / file.name).read_bytes()


@pytest.mark.parametrize("mode", ["closed", "silent", "forbidden", "lists only"])
def test_what_cannot_be_downloaded_gets_one_message(server, monkeypatch, mode):
    server.mode, address = mode, server.address
    monkeypatch.setattr(hub, "PATIENCE_SECONDS", 0.5)
    with socket.socket() as unheard:
        if mode == "closed":
            unheard.bind(("127.0.0.1", 0))
            point_at(monkeypatch, address := f"http://127.0.0.1:{unheard.getsockname()[1]}")
        for what, fetch in ((NAME, HFTextEncoder), (f"{address}/start.pth", hub.local_file)):
            with pytest.raises(GroundingError, match=f"^{what} is not on this machine.*`mmground download") as caught:
                fetch(what)
            assert "\n" not in str(caught.value)


def test_a_mistyped_folder_is_not_asked_of_the_hub(server, tmp_path):
    with pytest.raises(GroundingError, match="neither a folder nor"):
        HFTextEncoder(str(tmp_path / "absent"))
    assert server.requests == []


def test_code_in_a_hub_model_is_never_fetched_or_run(server):
    config = {"model_type": "its-own", "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}
    (server.folder / "config.json").write_text(json.dumps(config))
    (server.folder / "own.py").write_text("raise SystemExit")
    with pytest.raises(GroundingError, match="no code for this model"):
        HFTextEncoder(NAME)
    assert not any(path.endswith(".py") for path in server.requests)


def test_a_copy_of_what_download_lists_lets_another_machine_train(server, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    torch.save({"conv1.weight": torch.full((8, 3, 7, 7), 0.25)}, server.folder / "start.pth")
    start = dict(type="Pretrained", checkpoint=f"{server.address}/start.pth")
    backbone = dict(type="ResNet", depth=18, base_channels=8, out_indices=(2,), init_cfg=start)
    parts = {"backbone": backbone, "language_model": dict(type="HFTextEncoder", name=NAME)}
    model = {key: {"_delete_": True, **part} for key, part in parts.items()}
    (tmp_path / "own.py").write_text(f"_base_ = {str(config_path('resc_shapes'))!r}\nmodel = {model!r}\n")
    assert main(["download", "own.py"]) == 0
    folder, file = capsys.readouterr().out.splitlines()[1:]

    shutil.copytree(folder, tmp_path / "other/hub/models--lab--encoder")
    (tmp_path / "other/torch/hub/checkpoints").mkdir(parents=True)
    shutil.copy(file, tmp_path / "other/torch/hub/checkpoints")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "other/hub"))
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "other/torch"))
    monkeypatch.setattr("mmengine.runner.runner.collect_env", dict)  # it starts compilers
    server.mode, server.requests = "forbidden", []
    few = {f"{split}_dataloader.dataset.num_images": 2 for split in ("train", "val")}
    runner = RUNNERS.build(load_config("own.py", {"work_dir": "run", "optim_wrapper.optimizer.lr": 0.0, **few}))
    assert runner.train().backbone.conv1.weight.unique().tolist() == [0.25]
    assert (runner.iter, server.requests) == (1, [])


@pytest.mark.parametrize("model", ["dq-detr-open", "owlvit-b32"])
def test_a_shipped_model_makes_no_request_after_download(model, request, monkeypatch):
    assert main(["download", model]) == 0
    cache = constants.HF_HUB_CACHE
    server = request.getfixturevalue("server")
    server.mode = "forbidden"
    monkeypatch.setattr(constants, "HF_HUB_CACHE", cache)
    assert not load_model(model)[0].training
    assert server.requests == []
