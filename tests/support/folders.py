"""The model folders and exports that releases wrote."""

import shutil

import pytest

LATER = ("text_neck.requests.", "text_neck.roles.", "candidates.", "subject_head.")  # no release had these weights


@pytest.fixture
def released_folder(repo, tmp_path):
    """A whole copy of one. The records leave out the tensors that a folder shares with its bundled start."""
    from safetensors import safe_open
    from safetensors.numpy import load_file, save_file

    from mmground.utils.catalog import weights_path

    def copy(name, release="ed21100"):
        folder = shutil.copytree(repo / "tests/released" / release / name, tmp_path / name)
        if (changed := folder / "changed.safetensors").exists():
            start = {"tuned-open": "dq-detr-open", "packed-tiny": "dq-detr-tiny"}[name]
            with safe_open(changed, "np") as file:
                header = file.metadata()
            shared = {key: value for key, value in load_file(weights_path(start)).items() if not key.startswith(LATER)}
            save_file(shared | load_file(changed), folder / "weights.safetensors", header)
            changed.unlink()
        return folder

    return copy
