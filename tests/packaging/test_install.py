"""Installs into new environments. They borrow this one's dependencies, but not its mmground."""

import os
import shutil
import subprocess
import sys
import venv
import zipfile

import pytest
from PIL import Image

SOURCES = (
    "setup.py",
    "pyproject.toml",
    "MANIFEST.in",
    "LICENSE",
    "README.md",
    "model-index.yml",
    "projects",
    "configs",
    "tools",
)
PIP_OPTIONS = ("--no-deps", "--no-build-isolation", "--disable-pip-version-check")


def run(*command, **options):
    result = subprocess.run([str(word) for word in command], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


@pytest.fixture(scope="module")
def source(repo, tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    for path in filter(os.path.exists, (repo / name for name in SOURCES)):
        if path.is_dir():
            shutil.copytree(path, folder / path.name, ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
        else:
            shutil.copy(path, folder)
    return folder


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    """Built from the source distribution, as an index would serve it."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-c", f"import setuptools.build_meta as b; b.build_sdist({str(folder)!r})", cwd=source)
    run(sys.executable, "-m", "pip", "wheel", *PIP_OPTIONS, "-w", folder, *folder.glob("*.tar.gz"))
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_code_configs_tools_weights_and_the_start_up_file(source, wheel):
    names = set(zipfile.ZipFile(wheel).namelist())
    code = [*source.glob("projects/*/**/*.py"), *source.glob("projects/mmground/bundled/**/*.*")]
    code += [*source.glob("projects/*/*/*.json"), *source.glob("projects/*/*/*.txt")]
    shipped = [*source.glob("configs/**/*.*"), *source.glob("tools/*.*")]
    assert names >= {path.relative_to(source / "projects").as_posix() for path in code}
    assert names >= {f"mmground/.mim/{path.relative_to(source).as_posix()}" for path in shipped}
    assert any(name.endswith(".data/purelib/mmground.pth") for name in names)
    assert {name.split("/")[0].split("-")[0] for name in names} == {
        "mmground",
        "dq_detr",
        "mdetr",
        "open_vocab",
        "resc",
    }


@pytest.mark.parametrize("way", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_an_install_outside_the_checkout_trains_and_infers(source, wheel, tmp_path, way):
    if way == "git":
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.org")
        for command in (["init"], ["add", "."], ["commit", "-m", "snapshot"]):
            run("git", *identity, *command, cwd=source)
    venv.create(tmp_path / "env")
    [packages] = (tmp_path / "env").glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(path for path in sys.path if path.endswith("site-packages")))
    options = dict(cwd=tmp_path, env={**os.environ, "PATH": f"{tmp_path}/env/bin{os.pathsep}{os.environ['PATH']}"})
    options["env"].pop("PYTHONPATH", None)  # it may lead to the checkout
    target = wheel if way == "wheel" else f"git+{source.as_uri()}"
    run("python", "-m", "pip", "install", *PIP_OPTIONS, "--ignore-installed", target, **options)

    assert run("mmground", "configs", "resc_shapes", **options).startswith(str(packages))
    assert "dq-detr_open" in run("python", "-m", "mim", "search", "mmground", **options)
    assert "No problems found" in run("mmground", "doctor", **options)
    config = run("mmground", "configs", "resc_shapes", "--out-dir", "copied", **options).strip()
    few = ("train_cfg.max_epochs=1", "train_dataloader.dataset.num_images=8", "val_dataloader.dataset.num_images=2")
    run("python", "-m", "mim", "train", "mmdet", config, "--gpus", 0, "--cfg-options", *few, **options)
    Image.new("RGB", (80, 60), "red").save(tmp_path / "red.png")
    trained = ("--model", config, "--weights", "work_dirs/resc_shapes/epoch_1.pth")
    run("mmground", "infer", "red.png", "the red one", *trained, **options)
    run("mmground", "infer", "red.png", "a red wall", **options)
    assert len(list(tmp_path.glob("outputs/*.jpg"))) == 2
