"""Record the model folders, exports and JSONL files that a release writes, and what its models answer.

    PYTHONPATH=RELEASE/projects python tests/released/record_folders.py tests/released/COMMIT

Run it with the code of that release, once. The records are never made anew with later code.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

RUNS = Path(__file__).resolve().parent / "0.1.0"
CHANGED = "changed.safetensors"  # in place of a folder's weights: the tensors that its bundled start does not have
KEPT = 24  # of an answer's predictions
SENTENCE = "A smiling woman in an orange suit stands next to a flag."
SHAPES = "the red circle and two blue squares"
PHOTOGRAPHS = {
    "sentence": ("astronaut", dict(texts=SENTENCE)),
    "given phrases": ("astronaut", dict(texts=SENTENCE, phrases=["A smiling woman", "an orange suit"])),
    "a place": ("coffee", dict(texts="the spoon on the right of the cup")),
    "typed list": ("coffee", dict(texts="cat . cup")),
    "classes": ("coffee", dict(classes=["cup", "spoon", "cat"])),
    "prompts": ("astronaut", dict(classes={"she": "a woman", "flag": "flag"})),
}
DISCS = {
    "own classes": ("discs", {}),
    "mixed classes": ("discs", dict(classes=["zorb", "dog"])),
    "sentence": ("discs", dict(texts="a red ball on the left")),
    "typed list": ("discs", dict(texts="kip . zorb")),
}
SCENE = {
    "sentence": ("scene", dict(texts=SHAPES)),
    "given phrases": ("scene", dict(texts=SHAPES, phrases=["the red circle", "two blue squares"])),
    "typed list": ("scene", dict(texts="circle . square")),
    "classes": ("scene", dict(classes=["circle", "red square"])),
}
QUESTIONS = {
    **dict.fromkeys(("dq-detr-open", "dq-detr-tiny", "resc-tiny"), PHOTOGRAPHS),
    "tuned-open": DISCS,
    "packed-tiny": {"own classes": ("astronaut", {}), "sentence": PHOTOGRAPHS["sentence"]},
    "packed-paper": SCENE,
    "export-dq-detr": SCENE,
    "export-resc": SCENE,
}
STARTS = {"tuned-open": "dq-detr-open", "packed-tiny": "dq-detr-tiny"}


def discs(number):
    """A picture with a red and a blue disc, and its lines in YOLO's format."""
    image, lines = Image.new("RGB", (128, 64), "white"), []
    for label, colour in enumerate(("red", "blue")):
        x, y = 64 * ((label + number) % 2) + 4 + 7 * number % 26, 4 + (11 * number + 13 * label) % 26
        ImageDraw.Draw(image).ellipse([x, y, x + 28, y + 28], colour)
        lines.append(f"{label} {(x + 14) / 128} {(y + 14) / 64} {28 / 128} {28 / 64}\n")
    return image, "".join(lines)


def picture(name):
    if name in ("discs", "scene"):
        return np.array(discs(20)[0].resize((128, 64) if name == "discs" else (80, 64), Image.Resampling.NEAREST))
    import skimage.data

    return getattr(skimage.data, name)()


def open_model(name):
    from mmground import GroundingInferencer
    from mmground.apis.exported import ExportedInferencer

    return ExportedInferencer(name) if Path(name).name.startswith("export") else GroundingInferencer(name, device="cpu")


def answer(inferencer, image, question):
    """At threshold 0, as each prediction's spans and its numbers: the score, the box in fractions, phrase scores."""
    result = inferencer(picture(image), **question, threshold=0)["predictions"][0]
    size = np.array([result["width"], result["height"]] * 2)
    return [
        [item["spans"], [item["score"], *(item["box"] / size).tolist(), *item.get("phrase_scores", ())]]
        for item in result["predictions"]
    ]


def run(*words):
    from mmground.cli import main

    assert main([str(word) for word in words]) == 0


def fine_tune():
    """`finetune` as it is, but for a narrow adapter and a fixed number of epochs."""
    from mmground.apis.finetuning import recipe

    Path("data").mkdir()
    for number in range(6):
        image, lines = discs(number)
        image.save(f"data/{number}.png")
        Path(f"data/{number}.txt").write_text(lines)
    Path("data/classes.txt").write_text("kip\nzorb\n")

    def fit_narrow(cfg, *rest, fit=recipe._fit_model):
        fit(cfg, *rest)
        cfg.model.neck.adapter.width = 16

    recipe._fit_model, recipe._MOST_EPOCHS, recipe._FEWEST_STEPS, recipe._VALIDATIONS = fit_narrow, 30, 1, 1
    run("finetune", "data", "--out", "tuned-open", "--minutes", 60)


def store(name, out):
    """Copy a folder, with made-up paths for this machine's, and without the tensors that the package has."""
    from safetensors import safe_open
    from safetensors.torch import load_file, save_file

    import mmground
    from mmground.bundled.catalog import weights_path

    def elsewhere(text):
        package = str(Path(mmground.__file__).parents[1])
        return text.replace(os.getcwd(), "/home/author/work").replace(package, "/home/author/site-packages")

    shutil.copytree(name, out / name, ignore=shutil.ignore_patterns("run", "*.png"))
    if name in STARTS:
        weights, config, start = out / name / "weights.safetensors", out / name / "config.py", STARTS[name]
        config.write_text(elsewhere(config.read_text()))
        with safe_open(weights, "pt") as file:
            header = {key: elsewhere(text) for key, text in file.metadata().items()}
        own, bundled = load_file(weights), load_file(weights_path(start))
        assert bundled.keys() <= own.keys()
        changed = {key: value for key, value in own.items() if key not in bundled or not value.equal(bundled[key])}
        save_file(changed, out / name / CHANGED, header)
        weights.unlink()


def main():
    from mmground.formats import read_records
    from mmground.pictures import scenes
    from mmground.scoring.evaluation import evaluate

    out = Path(sys.argv[1]).resolve()
    out.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["MMGROUND_CACHE"] = str(Path("cache").absolute())
        run("pack", "dq-detr-tiny", "--out", "packed-tiny", "--classes", "person=a woman", "flag", "--threshold", 0.25)
        run("pack", RUNS / "paper/config.py", RUNS / "paper/epoch_1.pth", "--out", "packed-paper")
        for name, source in (("export-dq-detr", RUNS / "extended"), ("export-resc", RUNS / "resc")):
            run("export", "--model", source / "config.py", "--weights", source / "epoch_1.pth", "--out", name)
        fine_tune()
        answers = {}
        for name, questions in QUESTIONS.items():
            inferencer = open_model(name)
            found = {title: answer(inferencer, *question) for title, question in questions.items()}
            answers[name] = {title: {"count": len(rows), "best": rows[:KEPT]} for title, rows in found.items()}
            if Path(name).is_dir():
                store(name, out)
        rounded = json.loads(json.dumps(answers), parse_float=lambda text: round(float(text), 6))
        (out / "answers.json").write_text(json.dumps(rounded, separators=(",", ":")) + "\n")

        annotations = shutil.copy(scenes.generate("scenes", 1, 3, size=128), out / "annotations.jsonl")
        run("predict", next(Path("scenes").glob("*.jsonl")), "--model", "dq-detr-open", "--out", "predictions.jsonl")
        scores = evaluate(read_records(annotations), shutil.copy("predictions.jsonl", out)).scores()
        (out / "scores.json").write_text(json.dumps(scores) + "\n")


if __name__ == "__main__":
    main()
