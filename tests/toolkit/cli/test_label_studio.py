"""A round trip through a real Label Studio server on the loopback: import, fetch, correct, export and fine-tune."""

import json
import os
import secrets
import socket
import subprocess
import time
from urllib.request import ProxyHandler, Request, build_opener

import pytest
from PIL import Image
from skimage import data

from mmground.formats import read_records
from mmground.toolkit.cli import main

PROGRAM = os.environ.get("MMGROUND_LABEL_STUDIO")
pytestmark = pytest.mark.skipif(not PROGRAM, reason="tools/check_tools.sh installs Label Studio for this")


@pytest.fixture
def server(tmp_path):
    """A function that calls it. Its document root is `tmp_path`, and it makes no request of its own."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port, token = free.getsockname()[1], secrets.token_hex(20)
    settings = {"LOCAL_FILES_SERVING_ENABLED": "true", "LOCAL_FILES_DOCUMENT_ROOT": str(tmp_path)}
    settings |= {"COLLECT_ANALYTICS": "false", "LATEST_VERSION_CHECK": "false", "FEATURE_FLAGS_OFFLINE": "true"}
    settings |= {"BASE_DATA_DIR": str(tmp_path / "studio"), "SENTRY_DSN": "", "FRONTEND_SENTRY_DSN": ""}
    env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), **{f"LABEL_STUDIO_{k}": v for k, v in settings.items()}}
    command = [PROGRAM, "start", "--no-browser", "--internal-host", "127.0.0.1", "--port", str(port)]
    command += ["--username", "me@example.com", "--password", token, "--user-token", token, "--enable-legacy-api-token"]

    def call(path, body=None):
        headers = {"Authorization": f"Token {token}", "Content-Type": "application/json"}
        request = Request(f"http://127.0.0.1:{port}{path}", body and json.dumps(body).encode(), headers)
        with build_opener(ProxyHandler({})).open(request, timeout=120) as response:
            return response.read()

    with (tmp_path / "studio.log").open("w") as log, subprocess.Popen(command, env=env, stdout=log, stderr=log) as own:
        try:
            for _ in range(600):
                assert own.poll() is None, (tmp_path / "studio.log").read_text()[-3000:]
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(1)
            yield call
        finally:
            own.terminate()


def test_labels_are_imported_corrected_exported_and_fine_tuned_on(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ["a.jpg", "sub folder/a.jpg", "é #1.jpg"]
    (tmp_path / "photos/sub folder").mkdir(parents=True)
    for number, name in enumerate(names):
        Image.fromarray(data.coffee()[10 * number :, 20 * number :]).save(f"photos/{name}")
    assert main(["label", "photos", "--classes", "cup", "spoon", "--format", "label-studio", "--out", "t.json"]) == 0

    interface = (tmp_path / "t.config.xml").read_text()
    project = json.loads(server("/api/projects", {"title": "cups", "label_config": interface}))["id"]
    server("/api/storages/localfiles", {"project": project, "path": str(tmp_path / "photos")})
    server(f"/api/projects/{project}/import", json.loads((tmp_path / "t.json").read_text()))
    tasks = json.loads(server(f"/api/projects/{project}/tasks"))
    for task, name in zip(sorted(tasks, key=lambda task: task["id"]), names, strict=True):
        assert server(task["data"]["image"]) == (tmp_path / "photos" / name).read_bytes()
        cup, *_ = (each for each in task["predictions"][0]["result"] if each["value"]["rectanglelabels"] == ["cup"])
        spoon = {
            **cup,
            "id": "new",
            "value": {"x": 50, "y": 25, "width": 25, "height": 50, "rectanglelabels": ["spoon"]},
        }
        server(f"/api/tasks/{task['id']}/annotations", {"result": [cup, spoon]})
    (tmp_path / "corrected.json").write_bytes(server(f"/api/projects/{project}/export?exportType=JSON"))

    records = {record["img_path"]: record for record in read_records("corrected.json")}
    assert set(records) == {f"photos/{name}" for name in names}
    assert records["photos/a.jpg"]["instances"][1]["bbox"] == pytest.approx([300, 100, 450, 300])
    assert main(["finetune", "corrected.json", "--out", "model"]) == 0
    assert "spoon" in json.loads((tmp_path / "model/model.json").read_text())["class_thresholds"]
