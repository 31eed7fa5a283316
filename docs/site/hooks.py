"""MkDocs hooks: add the pages that lie beside the code, and adapt the links to them."""

import posixpath
import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).resolve().parents[2]
OUTSIDE = ("README.md", "CHANGELOG.md", "projects/**/README.md", "examples/*/README.md", "examples/onnx/*.py")
_CODE_OR_LINK = re.compile(r"```.*?```|`[^`\n]*`|\]\((?!\w+:)([^)#\s]+)", re.DOTALL)


def _on_site(path: str) -> str:
    """Where a file of the repository lies on the site."""
    return "index.md" if path == "README.md" else path.removeprefix("docs/")


def on_files(files: Files, config: Any) -> Files:
    for path in (path for pattern in OUTSIDE for path in ROOT.glob(pattern)):
        files.append(File.generated(config, _on_site(path.relative_to(ROOT).as_posix()), abs_src_path=str(path)))
    return files


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    """Links are written for the repository, so that they also work there."""
    folder = Path(page.file.abs_src_path).resolve().parent.relative_to(ROOT).as_posix()

    def relink(match: re.Match[str]) -> str:
        if match[1] is None:
            return match[0]
        target = _on_site(posixpath.normpath(posixpath.join(folder, match[1])))
        return "](" + posixpath.relpath(target, posixpath.dirname(page.file.src_uri) or ".")

    return _CODE_OR_LINK.sub(relink, markdown)
