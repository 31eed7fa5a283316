"""Uploads to a running `mmground serve`."""

import http.client
import io
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from fastapi.testclient import TestClient
from PIL import Image

from mmground import GroundingInferencer
from mmground.formats import rle
from mmground.toolkit.cli import main
from mmground.toolkit.cli.serve import listen
from mmground.toolkit.inference.options import PostProcessing
from mmground.toolkit.serve.service import build_server, build_service
from support.colours import scene


@pytest.fixture(scope="module")
def address(model_folder):
    command = [
        sys.executable,
        "-m",
        "mmground",
        "serve",
        "--model",
        model_folder,
        "--port",
        "0",
        "--max-upload-mb",
        "1",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        yield next(found[0] for line in process.stdout if (found := re.search(r"http://127\.0\.0\.1:\d+", line)))
        process.terminate()


def png(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def post(address, content, **fields):
    return requests.post(f"{address}/predict", files={"image": ("any name", content)}, data=fields, timeout=120)


def test_sixteen_clients_get_their_own_answers(address, blocks, model_folder):
    questions = [
        {"texts": [f"{n} red circles", "a square"]} if n % 2 else {"classes": [f"c{n}", "red"]} for n in range(16)
    ]
    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(lambda n: post(address, png(blocks(n)), **questions[n]).json(), range(16)))
    inferencer = GroundingInferencer(model_folder)
    for number, answer in enumerate(answers):
        wanted = inferencer(blocks(number), **questions[number])["predictions"]
        for ours, theirs in zip(answer["predictions"], wanted, strict=True):
            assert ours["text"] == theirs["text"]
            assert ours["predictions"][0]["box"] == pytest.approx(theirs["predictions"][0]["box"], abs=1e-3)


def test_health_the_description_and_the_models_own_classes(address, blocks):
    health = requests.get(f"{address}/health", timeout=120).json()
    assert health["status"] == "ok" and len(health["classes"]) == 3
    assert "/predict" in requests.get(f"{address}/openapi.json", timeout=120).json()["paths"]
    assert post(address, png(blocks(0))).json()["predictions"][0]["classes"] == health["classes"]


def test_bad_input_gets_its_cause_and_no_path_is_read(address, blocks, tmp_path):
    good, names = png(blocks(0)), tmp_path / "names.txt"
    names.write_text("secret")
    blocks(0).save(tmp_path / "a.png")
    for content, fields, status, cause in [
        (b"text", {"texts": "a"}, 400, "not an image"),
        (str(tmp_path / "a.png").encode(), {"texts": "a"}, 400, "not an image"),
        (good[:100], {"texts": "a"}, 400, "cannot read"),
        (good, {"texts": " "}, 400, "blank"),
        (good, {"texts": "a " * 200}, 400, "past the limit"),
        (good, {"texts": "собака"}, 400, "only English"),
        (good, {"texts": "a", "classes": "b"}, 400, "either"),
        (good, {"texts": "a", "threshold": "7"}, 400, "from 0 to 1"),
        (good, {"texts": "a", "threshold": "high"}, 400, "T or NAME=T"),
        (bytes(2**20 + 1), {"texts": "a"}, 413, "past the limit"),
    ]:
        response = post(address, content, **fields)
        assert response.status_code == status and cause in response.text
    assert "secret" not in post(address, good, classes=str(names)).text


@pytest.mark.parametrize("command", ["serve", "demo"])
def test_a_busy_port_names_the_option(address, capsys, command):
    assert main([command, "--port", address.rpartition(":")[2]]) == 2
    assert "--port" in capsys.readouterr().err


def test_no_part_of_a_request_is_passed_over(address, blocks):
    image, text = ("image", ("a.png", png(blocks(0)))), ("texts", (None, "a circle"))
    for request, where, cause in [
        ({"files": [image], "data": {"text": "a circle"}}, ["body", "text"], "texts"),
        ({"files": [image, text], "data": {"treshold": "0.9"}}, ["body", "treshold"], "threshold"),
        ({"files": [image, text], "params": {"threshold": "0.9"}}, ["query", "threshold"], "query parameters"),
        ({"files": [image, image, text]}, ["body", "image"], "one image"),
        ({"files": [image, text, ("image2", image[1])]}, ["body", "image2"], "no such field"),
        ({"files": [image, text], "data": {"threshold": ["0.1", "0.9"]}}, ["body", "threshold"], "one threshold"),
        ({"files": [image, ("classes", ("names.txt", b"cat"))]}, ["body", "classes"], "plain text"),
        ({"data": {"image": "a.png", "texts": "a"}}, ["body", "image"], "an uploaded file"),
        ({"json": {"image": "a.png", "texts": ["a"]}}, ["body", "image"], "multipart form"),
    ]:
        response = requests.post(f"{address}/predict", **request, timeout=120)
        assert response.status_code == 422
        (fault,) = response.json()["detail"]
        assert fault["loc"] == where and cause in fault["msg"]


def test_a_pasted_list_is_several_classes(address, blocks):
    assert post(address, png(blocks(0)), classes="cat, dog").json()["predictions"][0]["classes"] == ["cat", "dog"]


def test_answers_use_the_models_threshold_and_are_as_openapi_describes(inferencer, blocks):
    client = TestClient(build_service(inferencer, "model", 2**20))
    description = client.get("/openapi.json").json()
    response = description["paths"]["/predict"]["post"]["responses"]["200"]["content"]["application/json"]["schema"]
    assert response["$ref"].endswith("/Answer")
    assert {"box", "score", "spans", "phrase"} <= set(description["components"]["schemas"]["Prediction"]["properties"])
    for question in ({"texts": ["a red circle"]}, {"classes": ["circle", "square"]}):

        def ask(question=question, **more):
            return client.post("/predict", files={"image": png(blocks(0))}, data=question | more).json()["predictions"]

        everything = inferencer(blocks(0), **question, threshold=0)["predictions"]
        assert ask(threshold=0) == everything  # so the description leaves out no key
        best = everything[0]["predictions"][0]
        for inferencer.score_threshold, boxes in ((best["score"], [best]), (best["score"] + 1e-4, [])):
            assert ask()[0]["predictions"] == boxes


def test_connections_send_without_delay():
    with listen("127.0.0.1", 0) as listener, socket.create_connection(listener.getsockname()):
        connection = listener.accept()[0]
    with connection:
        assert connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def test_tiles_masks_and_a_videos_tracks(small_masker, finder, street_video, monkeypatch):
    client = TestClient(build_service(finder, "colours", 2**20))

    def ask(name, content, **fields):
        return client.post("/predict", files={"image": (name, content)}, data={"classes": "red", **fields})

    small = png(Image.fromarray(scene((400, 300), ((10, 10, 22, 22), (250, 20, 20)))))
    (result,) = ask("a.png", small, tile="auto", masks="true").json()["predictions"]
    assert result["tile"] == 100 and rle.area(result["predictions"][0]["mask"]) == pytest.approx(144, rel=0.2)
    assert "a tile is auto" in ask("a.png", small, tile="3").json()["detail"]
    results = ask("a.MP4", street_video.read_bytes(), track="true", every=2).json()["predictions"]
    assert [(each["frame"], each["image"], each["predictions"][0]["track_id"]) for each in results][-1] == (18, None, 1)
    assert ask("a.mp4", b"words").json()["detail"].startswith("the upload: not a")
    monkeypatch.setattr("mmground.toolkit.serve.service.MAX_FRAMES", 19)
    assert "20 frames are past the limit" in ask("a.mp4", street_video.read_bytes()).json()["detail"]


def test_thresholds_are_given_as_on_the_command_line(finder):
    client = TestClient(build_service(finder, "colours", 2**20))
    image = png(Image.fromarray(scene((99, 99), ((5, 5, 30, 30), (140, 20, 20)), ((50, 50, 90, 90), (20, 20, 102)))))

    def ask(*thresholds):
        return client.post("/predict", files={"image": image}, data={"classes": "red, blue", "threshold": thresholds})

    for thresholds, labels in [  # red scores 0.55, and blue 0.4
        ([""], ["red"]),
        (["red=0.6"], []),
        (["blue=0.3"], ["red", "blue"]),
        (["0.3", "RED=0.6"], ["blue"]),
    ]:
        assert [item["label"] for item in ask(*thresholds).json()["predictions"][0]["predictions"]] == labels
    assert "there is a threshold for 'ship'" in ask("ship=0.6").json()["detail"]
    assert ask("red=0.1", "red=0.9").status_code == 422


@pytest.mark.parametrize("field", ["every", "tile", "threshold", "masks", "track"])
def test_a_number_out_of_range_is_refused_by_name(finder, street_video, field):
    client = TestClient(build_service(finder, "colours", 2**20))
    for content in (street_video.read_bytes(), png(Image.fromarray(scene((9, 9))))):
        for number in ("9" * 30, "9" * 5000, "-1", "-" + "9" * 30, "1e400", "nan", "inf", "2.5"):
            fields = {"classes": "red", "track": "true", field: number}
            response = client.post("/predict", files={"image": content}, data=fields)
            assert response.status_code in (400, 422) and field in response.text


@pytest.fixture
def held_video(finder, street_video):
    """A server, and a connection whose video is held in its first frame until the last item is called."""
    started, go, forward = threading.Event(), threading.Event(), finder.forward

    def held(batch):
        started.set()
        go.wait()
        return forward(batch)

    finder.forward = held
    server = build_server(finder, "colours", 2**20)
    with listen("127.0.0.1", 0) as listener, ThreadPoolExecutor(1) as pool:
        port, running = listener.getsockname()[1], pool.submit(server.run, [listener])
        files = {"image": ("a.mp4", street_video.read_bytes())}
        form = requests.Request("POST", f"http://127.0.0.1:{port}", files=files, data={"classes": "red"}).prepare()
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
        try:
            connection.request("POST", "/predict", form.body, form.headers)
            assert started.wait(120)
            yield server, running, connection, go.set
        finally:
            go.set()
            connection.close()
            server.should_exit = True


def test_a_client_that_leaves_ends_its_work(held_video, finder):
    server, _, connection, release = held_video
    connection.close()
    while server.server_state.connections:  # until the server has seen it
        time.sleep(0.01)
    release()
    assert post(f"http://127.0.0.1:{connection.port}", png(Image.fromarray(scene((9, 9)))), classes="red").ok
    assert finder.asked == [(120, 200), (9, 9)]


def test_sigterm_ends_the_work(held_video, finder):
    server, running, connection, release = held_video
    server.handle_exit(signal.SIGTERM, None)
    release()
    response = connection.getresponse()
    assert response.status == 503 and b"stopping" in response.read()
    running.result(120)
    assert len(finder.asked) == 1


def test_an_upload_is_known_by_its_content(finder, street_video):
    client = TestClient(build_service(finder, "colours", 2**20))

    def ask(name, content):
        response = client.post("/predict", files={"image": (name, content)}, data={"classes": "red"})
        return [(each.get("frame"), each["predictions"][0]["box"]) for each in response.json()["predictions"]]

    assert [frame for frame, _ in ask("a.jpg", street_video.read_bytes())] == list(range(20))
    boxes = [[left, 5, left + 20, 25] for left in (0, 10, 20)]
    first, *others = (Image.fromarray(scene((60, 40), (box, (250, 20, 20)))) for box in boxes)
    assert ask("a.mp4", png(first)) == [(None, boxes[0])]
    for kind in ("TIFF", "GIF"):
        first.save(file := io.BytesIO(), kind, save_all=True, append_images=others)
        assert ask("blob", file.getvalue()) == list(enumerate(boxes))


def test_a_service_that_tracks_by_default_also_takes_photographs(finder):
    client = TestClient(build_service(finder, "colours", 2**20, PostProcessing(track=True)))
    files = {"image": png(Image.fromarray(scene((60, 40), ((5, 5, 25, 25), (250, 20, 20)))))}
    (result,) = client.post("/predict", files=files, data={"classes": "red"}).json()["predictions"]
    assert [item["box"] for item in result["predictions"]] == [[5, 5, 25, 25]]
    refused = client.post("/predict", files=files, data={"classes": "red", "track": "true"})
    assert refused.status_code == 400 and "needs a video" in refused.text
