import copy
import io
import json
import os
import re
import shutil
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from PIL import Image, ImageDraw

from mmground.errors import GroundingError
from mmground.formats import rle
from mmground.toolkit.inference.options import PostProcessing
from mmground.toolkit.serve.handler import show
from support.colours import ColourFinder, scene

TEXT = "the <b>red</b> circle and a  $blue$ square <img src=x onerror=document.title='ran'>"


class HeldFinder(ColourFinder):
    """Its answers wait while `go` is cleared. Taught examples, it finds green patches from a threshold of their own."""

    def __init__(self):
        super().__init__()
        self.go, self.waiting, self.learned = threading.Event(), threading.Event(), []
        self.go.set()

    def forward(self, queries):
        if not self.go.is_set():
            self.waiting.set()
        self.go.wait()
        return super().forward(queries)

    def like(self, examples):
        self.learned.append([[item["bbox"] for item in record["instances"]] for record in examples.records])
        taught = copy.copy(self)
        taught.classes, taught.class_thresholds = {"example": "example"}, {"example": 7 * len(examples.records) / 100}
        return taught

    @contextmanager
    def running(self, action):
        """The answer that `action` starts is running throughout the block."""
        self.waiting.clear()  # first, or it could erase the signal of an answer that is already on its way
        self.go.clear()
        try:
            action()
            assert self.waiting.wait(60)
            yield
        finally:
            self.go.set()


@pytest.fixture
def start(monkeypatch, tmp_path):
    """Serves a page with `build_page`'s arguments, and returns its address."""
    monkeypatch.setenv("GRADIO_ANALYTICS_ENABLED", "False")
    monkeypatch.setenv("GRADIO_TEMP_DIR", str(tmp_path / "gradio"))
    pytest.importorskip("gradio")
    from mmground.toolkit.serve.page import build_page, serve

    with ExitStack() as stack:

        def start(*arguments):
            page = build_page(*arguments)
            assert not page.analytics_enabled
            stack.callback(page.close)
            return serve(page)

        yield start


@pytest.fixture
def address(start, make_inferencer):
    return start("dq-detr", lambda name: make_inferencer(name, rounds=True), ["resc"])


@pytest.fixture(scope="module")
def browser():
    """A real browser, which can reach nothing but the loopback address."""
    chromium = os.environ.get("MMGROUND_TEST_BROWSER") or shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("install chromium, or name a browser in MMGROUND_TEST_BROWSER")
    flags = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=flags)


@pytest.fixture
def tab(browser):
    with browser.new_page(viewport={"width": 1280, "height": 800}) as page:
        page.set_default_timeout(60_000)
        yield page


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


def choose_the_baseline(tab):
    tab.get_by_text("Research baselines").click()
    tab.get_by_label("other (research baseline)").check()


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
    expect(report(tab)).to_have_value(re.compile("^Not found: cup\nNot found: red spoon\nNot found: plate"))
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
def test_the_json_holds_the_boxes_of_the_lines_and_no_others(inferencer, noise, question):
    scores = [item["score"] for item in show(inferencer, noise(), *question, 0).result["predictions"]]
    shown = show(inferencer, noise(), *question, sorted(scores)[len(scores) // 2])
    stored = [f"{item['score']:.2f}  {item['phrase']}" for item in shown.result["predictions"]]
    assert stored and stored == [line.rpartition("  [")[0] for line in shown.lines if line.endswith("]")]
    assert "phrases" not in shown.result and (not question[2] or all(line.endswith("ball") for line in stored))


def test_a_drawn_video_plays_in_a_browser(tab, finder, street_video):
    drawn = finder(street_video, "red", track=True, out_dir="out")["files"][0]
    tab.goto(Path(drawn).resolve().as_uri())
    tab.wait_for_function("document.querySelector('video').currentTime > 0.2")
    assert tab.evaluate("document.querySelector('video').duration") == pytest.approx(2, abs=0.11)


BRIGHT, DIM, RED = [20, 25, 70, 75], [120, 25, 170, 75], [85, 10, 105, 30]  # they score 0.98, 0.30 and 0.80
ELSEWHERE = [130, 40, 180, 90]


@pytest.fixture
def photos(tmp_path):
    """Two photographs of 200x100 pixels."""
    first = scene((200, 100), (BRIGHT, (20, 250, 20)), (DIM, (20, 77, 20)), (RED, (204, 20, 20)))
    Image.fromarray(first).save(tmp_path / "first.png")
    Image.fromarray(scene((200, 100), (ELSEWHERE, (20, 230, 20)))).save(tmp_path / "second.png")
    return tmp_path / "first.png", tmp_path / "second.png"


@pytest.fixture
def held(start, tab, expect, photos):
    """The model of a page that shows the red patch of the first photograph, and is ready for clicks on it."""
    finder = HeldFinder()
    tab.goto(start("colours", lambda _: finder, ["other"]))
    tab.get_by_label("Or classes").fill("red")
    add(tab, photos[0])
    expect(report(tab)).to_have_value(lines("red", (0.8, RED)))
    tab.get_by_text("An example in place of words").click()
    expect(tab.locator("#marks img")).to_have_js_property("naturalWidth", 1024)
    return finder


def add(tab, path):
    tab.locator("input[type=file]").set_input_files(path)


def press(tab, name):
    tab.get_by_role("button", name=name, exact=True).click()


def click_corners(tab, *sides):
    """Click at x, y, x, y and so on of a photograph of 200x100, without waiting for the page."""
    canvas = tab.locator("#marks img")
    for x, y in zip(sides[::2], sides[1::2], strict=True):
        place = canvas.bounding_box()
        scale = place["width"] / 200
        canvas.click(position={"x": x * scale, "y": place["height"] / 2 + (y - 50) * scale})


def lines(name, *found):
    return "\n".join(f"{score:.2f}  {name}  {box}" for score, box in found)


def near(*boxes):
    return [pytest.approx(box, abs=1.5) for box in boxes]


def test_the_slider_shows_what_applies_and_forgetting_leaves_nothing(tab, expect, held):
    threshold, both = tab.get_by_label("number input for Threshold"), lines("example", (0.98, BRIGHT), (0.3, DIM))
    expect(threshold).to_have_value("0.5")
    assert downloaded(tab)["threshold"] == 0.5
    tab.get_by_label("Sentence", exact=True).fill("a red patch")
    expect(tab.get_by_label("Phrases")).to_be_enabled()
    threshold.fill("0.9")
    expect(report(tab)).to_have_value(re.compile("^Nothing was found"))
    click_corners(tab, *BRIGHT)
    expect(report(tab)).to_have_value(both)
    expect(threshold).to_have_value("0.07")
    expect(tab.get_by_label("Phrases")).to_be_disabled()
    with held.running(lambda: tab.get_by_label("range slider for Threshold").press("ArrowLeft")):
        expect(threshold).to_have_value("0.06")
        threshold.fill("0.5")  # the model's threshold for words, which is not its own for the example
    expect(report(tab)).to_have_value(lines("example", (0.98, BRIGHT)))
    expect(threshold).to_have_value("0.5")
    press(tab, "Use the model's own threshold")
    expect(report(tab)).to_have_value(both)
    expect(threshold).to_have_value("0.07")

    tab.get_by_label("Sentence", exact=True).fill("")
    with held.running(lambda: press(tab, "Find")):
        press(tab, "Forget the examples")
        expect(tab.locator("#examples img")).to_have_count(0)
    expect(tab.get_by_role("alert")).to_contain_text("type either a sentence")
    for part in (report(tab), tab.get_by_text("Download these boxes"), tab.get_by_label("like these examples")):
        expect(part).to_be_hidden()
    expect(threshold).to_have_value("0.5")
    expect(tab.get_by_label("Phrases")).to_be_enabled()
    plain = Image.open(io.BytesIO(tab.request.get(tab.locator("#answer img").get_attribute("src")).body()))
    assert plain.size == (200, 100)


def test_nothing_is_lost_while_an_answer_is_running(tab, expect, held, photos):
    canvas = tab.locator("#marks img")
    with held.running(lambda: add(tab, photos[0])):
        tab.get_by_label("Or classes").fill("green")
        before = canvas.get_attribute("src")
        add(tab, photos[1])
        expect(canvas).not_to_have_attribute("src", before)
    expect(report(tab)).to_have_value(lines("green", (0.9, ELSEWHERE)))
    assert downloaded(tab)["image"] == "second.png"

    with held.running(lambda: click_corners(tab, *ELSEWHERE)):
        click_corners(tab, *BRIGHT, *RED)
        expect(tab.locator("#examples img")).to_have_count(3)
    expect(report(tab)).to_have_value(lines("example", (0.9, ELSEWHERE)))

    with held.running(lambda: press(tab, "Find")):
        assert held.learned[-1] == [near(ELSEWHERE, BRIGHT, RED)]
        ask(tab, "Or classes", "blue")
    expect(report(tab)).to_have_value(re.compile("^Not found: blue"))


def test_examples_are_shown_added_and_undone_in_the_next_photograph(tab, expect, held, photos):
    thumbnails, use = tab.locator("#examples img"), tab.get_by_label("like these examples")
    threshold = tab.get_by_label("number input for Threshold")
    click_corners(tab, *BRIGHT)
    expect(thumbnails).to_have_count(1)
    add(tab, photos[1])
    expect(report(tab)).to_have_value(lines("example", (0.9, ELSEWHERE)))
    expect(thumbnails).to_be_visible()
    expect(use).to_be_checked()
    tab.get_by_text("Forget the examples").scroll_into_view_if_needed()
    expect(tab.locator("#answer img")).to_be_in_viewport(ratio=1)

    click_corners(tab, 5, 5)
    press(tab, "Undo")  # takes back the corner alone
    click_corners(tab, *ELSEWHERE)
    expect(threshold).to_have_value("0.14")
    expect(thumbnails).to_have_count(2)
    assert held.learned[-1] == [near(BRIGHT), near(ELSEWHERE)]
    press(tab, "Undo")
    expect(threshold).to_have_value("0.07")
    expect(thumbnails).to_have_count(1)
    assert held.learned[-1] == [near(BRIGHT)]

    choose_the_baseline(tab)
    expect(tab.get_by_role("alert")).to_have_text("This model takes only words. To use your examples, choose colours.")
    expect(tab.get_by_label("Or classes")).to_have_value("red")
    use.uncheck()
    expect(report(tab)).to_have_value(re.compile("^Not found: red"))
    expect(threshold).to_have_value("0.5")


def test_a_download_that_fails(tab, expect, start, photos, tmp_path):
    """A model's download gives a message and can be tried again. That of the boxes needs no server."""
    failures = [GroundingError("cannot download the encoder"), OSError(28, "No space left on device")]

    def load(name):
        if name == "other" and failures:
            raise failures.pop(0)
        return ColourFinder()

    tab.goto(start("colours", load, ["other"]))
    tab.get_by_label("Or classes").fill("red")
    add(tab, photos[0])
    expect(report(tab)).to_be_visible()
    choose_the_baseline(tab)
    for cause in ("Cannot download the encoder", "No space left on device"):
        expect(tab.get_by_role("alert")).to_contain_text(cause)
        expect(report(tab)).to_be_hidden()
        expect(tab.get_by_text("Download these boxes")).to_be_hidden()
        press(tab, "Find")
    expect(report(tab)).to_have_value(lines("red", (0.8, RED)))
    expect(tab.get_by_role("alert")).to_contain_text("research baseline")

    shutil.rmtree(tmp_path / "gradio")
    tab.context.set_offline(True)
    assert [item["box"] for item in downloaded(tab)["predictions"]] == [RED]


def test_later_pages_and_videos_are_not_passed_over(tab, expect, held, photos, street_video, tmp_path):
    first, second = map(Image.open, photos)
    first.save(tmp_path / "pages.tif", save_all=True, append_images=[second])
    add(tab, tmp_path / "pages.tif")
    expect(tab.get_by_role("alert")).to_contain_text("first of the file's pages")
    expect(report(tab)).to_have_value(lines("red", (0.8, RED)))
    add(tab, street_video)
    expect(tab.get_by_role("alert")).to_contain_text("It is a video")


def test_a_marked_example_finds_its_like_with_masks(tab, expect, held, small_masker, tmp_path):
    held.masker, image = small_masker, Image.new("RGB", (200, 100))
    for left in (20, 120):
        ImageDraw.Draw(image).ellipse((left, 25, left + 50, 75), "lime")
    image.save(tmp_path / "discs.png")
    add(tab, tmp_path / "discs.png")
    expect(report(tab)).to_have_value(re.compile("^Not found: red"))
    tab.get_by_label("Masks").check()
    click_corners(tab, 20, 25, 70, 75)
    expect(report(tab)).to_have_value(re.compile("example"))
    found = downloaded(tab)["predictions"]
    assert sorted(item["box"][0] for item in found) == pytest.approx([20, 120], abs=4)
    assert [rle.area(item["mask"]) for item in found] == pytest.approx([3.14 * 25.5**2] * 2, rel=0.1)


def test_not_found_in_a_large_photograph_points_to_small_things():
    finder, large = ColourFinder(), scene((400, 300), ((10, 10, 22, 22), (250, 20, 20)))
    hint = 'This photograph is large. If the thing is small in it, tick "Small things".'
    assert show(finder, large, "", "red", "", None).lines == ["Not found: red", hint]
    assert show(finder, large, "a red dot", "", "", None).lines[-1] == hint
    tiled = show(finder, large, "", "red, blue", "", None, PostProcessing("auto"))
    assert tiled.lines == ["0.98  red  [10, 10, 22, 22]", "Not found: blue"]
    assert show(finder, large[:100, :100], "", "blue", "", None).lines == ["Not found: blue"]


def test_classes_with_thresholds_of_their_own_are_listed():
    finder, rgb = ColourFinder(), scene((100, 100))
    finder.class_thresholds = {"red": 0.2}
    shown = show(finder, rgb, "", "red, blue", "", None)
    assert shown.threshold == 0.2 and shown.lines[-1].startswith("Thresholds: red 0.2, blue 0.5.")
    shown = show(finder, rgb, "", "red, blue", "", 0.5)
    assert shown.threshold == 0.5 and shown.lines[-1] == "Not found: blue"


def test_small_things_work_with_a_model_that_has_rounds(make_inferencer, noise):
    shown = show(make_inferencer("resc", rounds=True), noise(0, 90, 110), "a dog", "", "", None, PostProcessing(64))
    assert shown.result["tile"] == 64 and shown.result["predictions"] and shown.rounds is None
