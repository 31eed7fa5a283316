import json
import os
import re
import shutil
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from PIL import Image, ImageDraw

from mmground.formats import rle

TEXT = "the <b>red</b> circle and a  $blue$ square <img src=x onerror=document.title='ran'>"


@pytest.fixture
def address(make_inferencer, monkeypatch, tmp_path):
    monkeypatch.setenv("GRADIO_ANALYTICS_ENABLED", "False")
    monkeypatch.setenv("GRADIO_TEMP_DIR", str(tmp_path / "gradio"))
    pytest.importorskip("gradio")
    from mmground.cli.web.page import build_page, serve

    page = build_page("dq-detr", lambda name: make_inferencer(name.split()[0], rounds=True), ["resc"], "resc open")
    assert not page.analytics_enabled
    yield serve(page)
    page.close()


@pytest.fixture
def tab():
    """A page of a real browser, which can reach nothing but the loopback address."""
    chromium = os.environ.get("MMGROUND_TEST_BROWSER") or shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("install chromium, or name a browser in MMGROUND_TEST_BROWSER")
    flags = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=flags)
        page = browser.new_page(viewport={"width": 1280, "height": 800})
        page.set_default_timeout(60_000)
        yield page
        browser.close()


@pytest.fixture
def expect(tab):
    from playwright.sync_api import expect

    expect.set_options(timeout=60_000)
    return expect


def report(tab):
    return tab.get_by_label("Score, phrase and box")


def ask(tab, label, text):
    tab.get_by_label(re.compile(f"^\\s*{label}")).fill(text)
    tab.get_by_role("button", name="Find").click()


def downloaded(tab):
    with tab.expect_download() as download:
        tab.get_by_text("Download these boxes").click()
    return json.loads(download.value.path().read_text())


def bottom(part):
    return part.bounding_box()["y"] + part.bounding_box()["height"]


def test_the_page_in_a_browser(tab, expect, address, make_inferencer, noise, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    photo = tmp_path / "côté.jpg"
    Image.fromarray(noise()).convert("CMYK").save(photo, exif=exif)
    assert urlsplit(address).hostname == "127.0.0.1"
    hosts = set()
    tab.on("request", lambda request: hosts.add(urlsplit(request.url).hostname))
    tab.goto(address)

    tab.locator("input[type=file]").set_input_files(photo)
    expect(tab.get_by_role("alert")).to_contain_text("type either a sentence")
    ask(tab, "Sentence", TEXT)
    best = make_inferencer("dq-detr")(photo, TEXT)["predictions"][0]["predictions"][0]
    box = ", ".join(f"{side:.0f}" for side in best["box"])
    expect(report(tab)).to_have_value(re.compile(rf"^{best['score']:.2f} .*\[{box}\]"))
    expect(tab.locator("#answer img")).to_be_visible()
    expect(tab.locator("#rounds img")).to_have_count(0)
    expect(tab.get_by_role("alert")).to_have_count(0)
    assert bottom(tab.locator("#answer img")) <= 800

    tab.get_by_label("range slider for Threshold").press("End")
    expect(report(tab)).to_have_value(re.compile("Nothing was found"))

    tab.get_by_label("The one that is described").check()
    expect(tab.locator("#rounds img")).to_be_visible()
    expect(tab.get_by_role("alert")).to_have_count(0)
    tab.get_by_label("All that is named").check()
    expect(tab.locator("#rounds img")).to_have_count(0)

    expect(tab.get_by_label("resc (research baseline)")).to_be_hidden()
    tab.get_by_text("Research baselines").click()
    tab.get_by_label("resc (research baseline)").check()
    expect(report(tab)).to_have_value(re.compile(re.escape(TEXT)))
    expect(tab.locator("#rounds img")).to_be_visible()
    expect(tab.get_by_role("alert")).to_contain_text("even where the thing is absent")

    ask(tab, "Phrases", "<b>${1+1} {{value}}</b>")
    expect(tab.get_by_role("alert")).to_contain_text("does not hold the phrase '<b>${1+1} {{value}}</b>'")
    assert tab.title() == "mmground" and tab.locator("b").count() == 0
    assert hosts - {None} == {"127.0.0.1"}


def test_an_error_is_a_message_and_leaves_no_earlier_answer(tab, expect, address, photo, tmp_path):
    tab.goto(address)
    message, threshold = tab.get_by_role("alert"), tab.get_by_label("number input for Threshold")
    tab.get_by_label("Sentence", exact=True).fill("a dog chases a dog")
    (tmp_path / "x.jpg").write_text("words")
    (tmp_path / "empty.png").touch()
    (tmp_path / "paper.pdf").write_text("%PDF-1.4")
    Image.new("1", (20_000, 10_000)).save(tmp_path / "huge.png")
    tab.locator("input[type=file]").set_input_files(photo)
    expect(report(tab)).to_be_visible()
    for name in ("x.jpg", "empty.png", "paper.pdf", "huge.png"):
        tab.locator("input[type=file]").set_input_files(tmp_path / name)
        expect(message).to_contain_text(re.compile(f"{name}: (not an image|the image is past)"))
        for part in (tab.locator("#answer img"), report(tab), tab.get_by_text("Download these boxes")):
            expect(part).to_be_hidden()

    tab.locator("input[type=file]").set_input_files(photo)
    for text, cause in (("a dog " * 99, "^The sentence is too long for this model$"), ("собака", "only English")):
        ask(tab, "Sentence", "a dog")
        expect(report(tab)).to_be_visible()
        boxed = tab.locator("#answer img").get_attribute("src")
        ask(tab, "Sentence", text)
        expect(message).to_have_text(re.compile(cause))
        expect(report(tab)).to_be_hidden()
        expect(tab.locator("#answer img")).not_to_have_attribute("src", boxed)

    tab.get_by_label("Sentence", exact=True).fill("a dog")
    threshold.fill("")
    threshold.fill("1")
    expect(report(tab)).to_have_value(re.compile("Nothing was found"))
    tab.get_by_role("button", name="own threshold").click()
    expect(threshold).to_have_value("0")
    for upload in (tmp_path / "gradio").rglob(photo.name):
        upload.unlink()
    tab.get_by_role("button", name="Find").click()
    expect(message).to_contain_text("add the photograph again")
    assert tab.get_by_text("Error", exact=True).count() == 0


def test_classes_then_a_sentence_on_a_phone(tab, expect, address):
    tab.set_viewport_size({"width": 390, "height": 750})
    tab.goto(address)
    tab.get_by_role("button", name="Coffee").click()
    expect(report(tab)).to_have_value(re.compile("saucer"))
    expect(tab.locator("#answer img")).to_be_in_viewport(ratio=1)
    assert tab.evaluate("[scrollY, document.documentElement.scrollWidth]") == [0, 390]

    tab.get_by_label("number input for Threshold").fill("1")
    ask(tab, "Or classes", "cup\r\nred spoon\nplate=a saucer\n")  # a column, pasted from a spreadsheet
    expect(report(tab)).to_have_value("Not found: cup\nNot found: red spoon\nNot found: plate")
    result = downloaded(tab)
    assert result["predictions"] == [] and result["width"] == 600 and "[x1, y1, x2, y2] in pixels" in result["about"]

    tab.get_by_label("Sentence", exact=True).fill("a cup, and a spoon")
    expect(tab.get_by_label("Or classes")).to_have_value("")
    tab.get_by_role("button", name="Find").click()
    expect(report(tab)).to_have_value(re.compile("Nothing was found"))
    assert "classes" not in downloaded(tab)


@pytest.mark.parametrize(
    "question", [("a dog chases a red ball", "", ""), ("a dog chases a red ball", "", "ball"), ("", "dog, ball", "")]
)
def test_the_json_holds_the_boxes_of_the_lines_and_no_others(inferencer, photo, question):
    from mmground.cli.web.answers import show

    scores = [item["score"] for item in show(inferencer, str(photo), *question, 0).result["predictions"]]
    shown = show(inferencer, str(photo), *question, sorted(scores)[len(scores) // 2])
    stored = [f"{item['score']:.2f}  {item['phrase']}" for item in shown.result["predictions"]]
    assert stored and stored == [line.rpartition("  [")[0] for line in shown.lines if "Not found" not in line]
    assert "phrases" not in shown.result and (not question[2] or all(line.endswith("ball") for line in stored))


def test_a_drawn_video_plays_in_a_browser(tab, finder, street_video):
    drawn = finder(street_video, "red", track=True, out_dir="out")["files"][0]
    tab.goto(Path(drawn).resolve().as_uri())
    tab.wait_for_function("document.querySelector('video').currentTime > 0.2")
    assert tab.evaluate("document.querySelector('video').duration") == pytest.approx(2, abs=0.11)


def test_a_marked_example_finds_its_like_with_masks(tab, expect, small_masker, finder, monkeypatch, tmp_path):
    monkeypatch.setenv("GRADIO_ANALYTICS_ENABLED", "False")
    monkeypatch.setenv("GRADIO_TEMP_DIR", str(tmp_path / "gradio"))
    learned = []
    finder.like = lambda examples: learned.append(examples) or finder
    from mmground.cli.web.page import build_page, serve

    image = Image.new("RGB", (200, 100))
    for left in (20, 120):
        ImageDraw.Draw(image).ellipse((left, 25, left + 50, 75), "lime")
    image.save(tmp_path / "discs.png")
    page = build_page("colours", lambda _: finder)
    try:
        tab.goto(serve(page))
        tab.locator("input[type=file]").set_input_files(tmp_path / "discs.png")
        expect(tab.get_by_role("alert")).to_contain_text("type either a sentence")
        tab.get_by_label("Masks").check()
        tab.get_by_text("An example in place of words").click()
        canvas = tab.locator("#marks img")
        for x, y in ((20, 25), (70, 75)):
            expect(canvas).to_have_js_property("naturalWidth", 1024)
            before, place = canvas.get_attribute("src"), canvas.bounding_box()
            scale = place["width"] / 200
            canvas.click(position={"x": x * scale, "y": place["height"] / 2 + (y - 50) * scale})
            expect(canvas).not_to_have_attribute("src", before)
        expect(report(tab)).to_have_value(re.compile("example"))
        found = downloaded(tab)["predictions"]
    finally:
        page.close()
    ((record,),) = (examples.records for examples in learned)
    assert [item["bbox"] for item in record["instances"]] == [pytest.approx([20, 25, 70, 75], abs=1.5)]
    assert sorted(item["box"][0] for item in found) == pytest.approx([20, 120], abs=4)
    assert [rle.area(item["mask"]) for item in found] == pytest.approx([3.14 * 25.5**2] * 2, rel=0.1)
