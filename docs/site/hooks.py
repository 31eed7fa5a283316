"""MkDocs hooks: add the pages that lie beside the code, and generate the reference of commands and components."""

import argparse
import ast
import html
import importlib
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

from mmground.toolkit.cli import COMMANDS

ROOT = Path(__file__).resolve().parents[2]
OUTSIDE = ("README.md", "CHANGELOG.md", "projects/**/README.md", "examples/*/README.md", "examples/onnx/*.py")
_BRIEF = "{members: false, show_root_full_path: false, show_if_no_docstring: true}"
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

    generated = {"commands.md": _commands, "components.md": _components}.get(page.file.src_uri, list)
    return "\n".join([_CODE_OR_LINK.sub(relink, markdown), *generated()])


def _plain(text: str) -> str:
    """A help text as Markdown. Its code spans stay as they are."""
    parts = re.split("(`[^`]*`)", text)
    return "".join(part if part.startswith("`") else html.escape(part).replace("|", "&#124;") for part in parts)


def _commands() -> Iterator[str]:
    yield "| Command | Use it to |\n|---|---|"
    yield from (f"| [`{name}`](#mmground-{name}) | {_plain(summary)} |" for name, summary in COMMANDS.items())
    for name, summary in COMMANDS.items():
        parser = argparse.ArgumentParser(f"mmground {name}", add_help=False)
        importlib.import_module(f"mmground.toolkit.cli.{name.replace('-', '_')}").add_arguments(parser)
        formatter = argparse.HelpFormatter(parser.prog, width=100)
        formatter.add_usage(None, parser._actions, parser._mutually_exclusive_groups, prefix="")
        yield f"\n## mmground {name}\n\n{_plain(summary[0].upper() + summary[1:])}. {_plain(parser.epilog or '')}\n"
        yield f"```text\n{formatter.format_help()}```\n\n| Argument | Meaning |\n|---|---|"
        for action in parser._actions:
            if action.help != argparse.SUPPRESS:
                meaning = formatter._expand_help(action) if action.help else ""
                yield f"| `{formatter._format_action_invocation(action)}` | {_plain(meaning)} |"


def _components() -> Iterator[str]:
    by_package: dict[str, list[str]] = {}
    for path in sorted((ROOT / "projects").rglob("*.py")):
        module = path.relative_to(ROOT / "projects").with_suffix("").parts
        for node in ast.parse(path.read_text("utf-8")).body:
            if isinstance(node, ast.ClassDef) and "register_module" in str(list(map(ast.unparse, node.decorator_list))):
                by_package.setdefault(".".join(module[:-1][:2]), []).append(".".join([*module, node.name]))
    for package, classes in sorted(by_package.items()):
        yield f"\n## {package}\n"
        yield from (f"::: {name}\n    options: {_BRIEF}\n" for name in classes)
