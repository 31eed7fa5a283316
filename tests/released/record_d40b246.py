"""Record what commit d40b246 stores, and what its bundled models predict.

    PYTHONPATH=RELEASE/projects python tests/released/record_d40b246.py tests/released/d40b246

Run it with the code of that commit, once. The records are never made anew with later code.
"""

import json
import os
import runpy
import shutil
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

HERE = Path(__file__).resolve().parent
runs = SimpleNamespace(**runpy.run_path(str(HERE / "record.py")))
folders = SimpleNamespace(**runpy.run_path(str(HERE / "record_folders.py")))

STEP_CHECKPOINT = "epoch_1_plus_1.pth"
WORDING = {
    "a count": ("coffee", dict(texts="two cups")),
    "a negation": ("astronaut", dict(texts="a woman without a hat")),
}
QUESTIONS = {
    **dict.fromkeys(("dq-detr-open", "resc-open"), folders.PHOTOGRAPHS | WORDING),
    **dict.fromkeys(("dq-detr-tiny", "resc-tiny"), folders.PHOTOGRAPHS),
    "tuned-open": folders.DISCS,
    "export-classes": {"own classes": ("scene", {}), "one class": ("scene", dict(classes=["circle"]))},
}


def fine_tune():
    Path("discs").mkdir()
    for number in range(8):
        image, lines = folders.discs(number)
        image.save(f"discs/{number}.png")
        Path(f"discs/{number}.txt").write_text(lines)
    Path("discs/classes.txt").write_text("kip\nzorb\n")
    folders.run("finetune", "discs", "--out", "tuned-open")


def train(out):
    """Keep a work folder as it is after the second epoch's first step, and return the finished run's predictions."""
    import torch
    from mmdet.registry import RUNNERS
    from mmengine.config import Config
    from mmengine.hooks import Hook

    from mmground import GroundingInferencer, config_path

    def elsewhere(value):
        return value.replace(os.getcwd(), "/home/author/work") if isinstance(value, str) else value

    class KeepFolder(Hook):
        def before_train_iter(self, runner, batch_idx, data_batch=None):
            if (runner.epoch, batch_idx) == (1, 1):
                out.mkdir()
                shutil.copy("run/dq-detr_shapes.py", out / "config.py")
                (out / "last_checkpoint").write_text(elsewhere(Path("run/last_checkpoint").read_text()))
                checkpoint = torch.load(f"run/{STEP_CHECKPOINT}", weights_only=False)
                info = checkpoint["message_hub"]["runtime_info"]
                info.update({key: elsewhere(value) for key, value in info.items()})
                torch.save(checkpoint, out / STEP_CHECKPOINT)

    cfg = Config.fromfile(config_path("dq-detr_shapes"))
    cfg.merge_from_dict(runs.DQ_DETR)
    cfg.merge_from_dict(
        {"work_dir": "run", "train_dataloader.batch_size": 4, "default_hooks.step_checkpoint.interval": 1}
    )
    runner = RUNNERS.build(cfg)
    runner.register_hook(KeepFolder())
    runner.train()
    return GroundingInferencer("run/dq-detr_shapes.py", "run/epoch_2.pth", "cpu")


def recorded(inferencer, questions):
    found = {title: folders.answer(inferencer, *question) for title, question in questions.items()}
    return {title: {"count": len(rows), "best": rows[: folders.KEPT]} for title, rows in found.items()}


def main():
    out = Path(sys.argv[1]).resolve()
    out.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["MMGROUND_CACHE"] = str(Path("cache").absolute())
        answers = {"run": recorded(train(out / "run"), folders.SCENE)}
        model = ("--model", "run/dq-detr_shapes.py", "--weights", "run/epoch_2.pth")
        folders.run("export", *model, "--classes", "circle", "box=red square", "--out", "export-classes")
        fine_tune()
        for name, questions in QUESTIONS.items():
            answers[name] = recorded(folders.open_model(name), questions)
            if Path(name).is_dir():
                folders.store(name, out)
        rounded = json.loads(json.dumps(answers), parse_float=lambda text: round(float(text), 6))
        (out / "answers.json").write_text(json.dumps(rounded, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
