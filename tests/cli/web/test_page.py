import json
import os
import re
import shutil
from urllib.parse import urlsplit

import pytest
from PIL import Image

TEXT = "the <b>red</b> circle and a  $blue$ square <img src=x onerror=document.title='ran'>"


@pytest.fixture
def address(make_inferencer, monkeypatch, tmp_path):
    monkeypatch.setenv("GRADIO_ANALYTICS_ENABLED", "False")
    monkeypatch.setenv("GRADIO_TEMP_DIR", str(tmp_path / "gradio"))
    pytest.importorskip("gradio")
    from mmground.cli.web.page import build_page, serve

    page = build_page(["dq-detr", "resc"], lambda name: make_inferencer(name, rounds=True))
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


def test_the_page_in_a_browser(tab, address, make_inferencer, noise, tmp_path):
    from playwright.sync_api import expect

    expect.set_options(timeout=60_000)
    exif = Image.Exif()
    exif[0x0112] = 6
    photo = tmp_path / "côté.jpg"
    Image.fromarray(noise()).convert("CMYK").save(photo, exif=exif)
    assert urlsplit(address).hostname == "127.0.0.1"
    hosts = set()
    tab.on("request", lambda request: hosts.add(urlsplit(request.url).hostname))
    tab.goto(address)
    report = tab.get_by_label("Score, box and phrase")

    tab.locator("input[type=file]").set_input_files(photo)
    expect(report).to_have_value(re.compile("type a sentence"))
    tab.get_by_label("Sentence", exact=True).fill(TEXT)
    tab.get_by_role("button", name="Find").click()
    best = make_inferencer("dq-detr")(photo, TEXT)["predictions"][0]["predictions"][0]
    numbers = r"\D+".join([f"{best['score']:.2f}", *(f"{side:.0f}" for side in best["box"])])
    expect(report).to_have_value(re.compile(f"^{numbers}"))
    expect(tab.locator("#answer img")).to_be_visible()
    expect(tab.locator("#rounds img")).to_have_count(0)

    tab.get_by_label("range slider for Threshold").press("End")
    expect(report).to_have_value(re.compile("no box reaches the threshold of 1"))

    tab.get_by_label("resc", exact=True).check()
    expect(report).to_have_value(re.compile(re.escape(TEXT)))
    expect(tab.locator("#rounds img")).to_be_visible()
    tab.screenshot(path=tmp_path / "page.png", full_page=True)

    tab.get_by_label("Phrases (optional)").fill("<b>a green one</b>")
    tab.get_by_role("button", name="Find").click()
    expect(report).to_have_value(re.compile("'<b>a green one</b>' is not in the caption"))
    assert tab.title() == "mmground" and tab.locator("b").count() == 0
    assert hosts - {None} == {"127.0.0.1"}


def test_bad_input_gets_our_message_and_costs_no_answer(tab, address, photo, tmp_path):
    from playwright.sync_api import expect

    expect.set_options(timeout=60_000)
    tab.goto(address)
    report, find = tab.get_by_label("Score, box and phrase"), tab.get_by_role("button", name="Find")
    threshold = tab.get_by_label("number input for Threshold")
    tab.get_by_label("Sentence", exact=True).fill("a dog chases a dog")
    tab.get_by_label("Phrases (optional)").fill("a dog")
    tab.locator("input[type=file]").set_input_files(photo)
    expect(report).to_have_value(re.compile(r"a dog\n(.*\n)*.*a dog$"))
    picture = tab.locator("#answer img").get_attribute("src")
    for part in (find, report, tab.locator("#answer img")):
        assert part.bounding_box()["y"] + part.bounding_box()["height"] <= 800

    (tmp_path / "x.jpg").write_text("words")
    (tmp_path / "empty.png").touch()
    (tmp_path / "paper.pdf").write_text("%PDF-1.4")
    Image.new("1", (20_000, 10_000)).save(tmp_path / "huge.png")
    for name in ("x.jpg", "empty.png", "paper.pdf", "huge.png"):
        tab.locator("input[type=file]").set_input_files(tmp_path / name)
        expect(report).to_have_value(re.compile(f"^{name}: (not an image|the image is past)"))
        expect(tab.locator("#answer img")).to_have_attribute("src", picture)

    threshold.fill("")
    threshold.fill("1")
    expect(report).to_have_value(re.compile("a dog"))
    tab.get_by_role("button", name="own threshold").click()
    expect(threshold).to_have_value("0.5")
    for upload in (tmp_path / "gradio").rglob(photo.name):
        upload.unlink()
    find.click()
    expect(report).to_have_value(re.compile("add the photograph again"))
    assert tab.get_by_text("Error", exact=True).count() == 0


def test_an_example_of_classes_and_its_download(tab, address, tmp_path):
    from playwright.sync_api import expect

    expect.set_options(timeout=60_000)
    tab.goto(address)
    tab.get_by_label("number input for Threshold").fill("0")
    tab.get_by_role("button", name="Coffee").click()
    expect(tab.get_by_label("Score, box and phrase")).to_have_value(re.compile("saucer"))
    tab.screenshot(path=tmp_path / "page.png")
    with tab.expect_download() as download:
        tab.get_by_text("Download the boxes").click()
    result = json.loads(download.value.path().read_text())
    assert {item["label"] for item in result["predictions"]} == {"cup", "spoon", "saucer", "laptop"}
    assert "[x1, y1, x2, y2] in pixels" in result["about"] and result["width"] == 600
