"""Write the manual's three reference pages from the source: commands.md, api.md and components.md.

Run it after a change to an option, a public docstring or a registered class. It imports no torch.
"""

import argparse
import ast
import importlib
import re
from collections import Counter
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from mmground.toolkit.cli import COMMANDS

ROOT = Path(__file__).resolve().parents[1]
NOTICE = "<!-- Written by tools/write_reference.py -->"
CLAUSE_STARTS = "and|as|by|each|for|from|in|over|so|where|which|with|without"
Definition = ast.ClassDef | ast.FunctionDef

# Each section's public names. A class that is followed by methods shows those too, and its arguments.
API = {
    "Inference": (
        "mmground.GroundingInferencer __call__ frames from_model like save_model stream clear_caches",
        "mmground.ExportedInferencer",
        "mmground.to_detections",
        "mmground.GroundingError",
        "mmground.config_path",
    ),
    "Data and scores": (
        "mmground.formats.read_records",
        "mmground.scoring.evaluation.evaluate",
        "mmground.pictures.scenes.generate",
    ),
    "Writing a model": (
        "mmground.models.GroundingDetector",
        "mmground.models.ImageFeatures",
        "mmground.models.TextFeatures",
        "resc.SubQuery",
        "resc.RoundState",
    ),
    "In your own loop": (
        "mmground.engine.feature_cache.with_feature_cache",
        "mmground.runtime.fast.build_stages",
        "mmground.errors.report_errors_briefly",
        "mmground.compat.allocator.keep_large_blocks",
    ),
}


def markdown(text: str) -> str:
    """Text on one line, in which only code spans are markup."""
    parts = re.split("(`[^`]*`)", " ".join(text.split()))
    return "".join(part if part.startswith("`") else re.sub(r"([*<\[])", r"\\\1", part) for part in parts)


def first_sentence(text: str) -> str:
    return re.split(r"(?<=\.)(?<!Eq\.)(?<!al\.)(?<!\.\.)\s", markdown(text.partition("\n\n")[0]))[0]


def main_clause(text: str) -> str:
    """A first sentence without the clauses that follow its main one."""
    sentence = first_sentence(text)
    clause = re.match(rf"((?:\S+ ){{3,}}?[^\s,]+)(?::|, (?:{CLAUSE_STARTS})) ", sentence)
    return f"{clause[1]}." if clause and clause[1].count("`") % 2 == 0 else sentence


def usage(action: argparse.Action) -> str:
    """How an argument is typed. argparse's own spelling changes between versions of Python."""
    value = str(action.metavar or "|".join(map(str, action.choices or ())) or action.dest.upper())
    values = {"0": "", "?": f"[{value}]", "*": f"[{value}...]", "+": f"{value}..."}.get(str(action.nargs), value)
    if not action.option_strings:
        return values if action.required or values.startswith("[") else f"[{values}]"
    return f"{action.option_strings[0]} {values}".strip()


def option_line(action: argparse.Action) -> str:
    return f"- `{usage(action)}`: {markdown((action.help or '') % vars(action))}"


def commands_page() -> Iterator[str]:
    parsers = {name: argparse.ArgumentParser(add_help=False) for name in COMMANDS}
    for name, parser in parsers.items():
        importlib.import_module(f"mmground.toolkit.cli.{name.replace('-', '_')}").add_arguments(parser)
    uses = Counter((usage(action), option_line(action)) for parser in parsers.values() for action in parser._actions)
    shared: dict[str, str] = {}  # of each argument that several commands have, its most common line
    for (typed, line), count in uses.most_common():
        if count > 1 and not typed.startswith("--out "):  # each command's output belongs beside it
            shared.setdefault(typed.split()[0], line)

    yield "# Commands\n"
    yield "`mmground COMMAND --help` says more. [Shared options](#shared-options) come last. The exit status is 0 on"
    yield "success, 2 on bad input, 130 after an interruption, and 141 after a broken pipe.\n"
    for name, parser in parsers.items():
        needed = [usage(action) for action in parser._actions if action.required or not action.option_strings]
        yield f"## {name}\n\n`{' '.join([name, *needed])}`: {markdown(COMMANDS[name])}.\n"
        is_shared = {action: option_line(action) in shared.values() for action in parser._actions}
        yield from (option_line(action) for action in parser._actions if not is_shared[action])
        flags = [f"`{action.option_strings[0]}`" for action in is_shared if is_shared[action] and action.option_strings]
        yield f"\nAlso {', '.join(flags)}.\n" if flags else ""
    yield "## Shared options\n"
    yield from (shared[flag] for flag in sorted(shared))


@cache
def definitions() -> list[tuple[str, str, Definition]]:
    """The module, the source text and the node of each top-level class and function."""
    found = []
    for path in sorted((ROOT / "projects").rglob("*.py"), key=Path.as_posix):
        module, source = ".".join(path.relative_to(ROOT / "projects").with_suffix("").parts), path.read_text("utf-8")
        found += [(module, source, node) for node in ast.parse(source).body if isinstance(node, Definition)]
    return found


def find(name: str) -> tuple[str, Definition]:
    """The source text and the node of a dotted name, which a package may have imported from one of its modules."""
    package, _, last = name.rpartition(".")
    (found,) = [
        (source, node) for module, source, node in definitions() if node.name == last and module.startswith(package)
    ]
    return found


def method(source: str, node: Definition, name: str) -> tuple[str, ast.FunctionDef] | None:
    """A class's method, also where it is inherited from one of our classes."""
    for member in node.body:
        if isinstance(member, ast.FunctionDef) and member.name == name:
            return source, member
    bases = [getattr(base, "id", None) for base in getattr(node, "bases", ())]
    inherited = (method(text, base, name) for _, text, base in definitions() if base.name in bases)
    return next(filter(None, inherited), None)


def parameters(source: str, function: ast.FunctionDef) -> str:
    """A signature without its annotations, and with its defaults as they are written."""

    def spelt(argument: ast.arg, default: ast.expr | None) -> str:
        return f"{argument.arg}={ast.get_source_segment(source, default)}" if default else argument.arg

    spec = function.args
    defaults = [*[None] * (len(spec.args) - len(spec.defaults)), *spec.defaults]
    names = [name for name in map(spelt, spec.args, defaults) if name not in ("self", "cls")]
    names += [f"*{spec.vararg.arg}"] if spec.vararg else ["*"] if spec.kwonlyargs else []
    names += map(spelt, spec.kwonlyargs, spec.kw_defaults)
    return ", ".join([*names, f"**{spec.kwarg.arg}"] if spec.kwarg else names)


def described(node: Definition, with_arguments: bool) -> Iterator[str]:
    """The first sentence of a docstring, of its Returns, and on request of each entry of its Args."""
    text = ast.get_docstring(node) or ""
    sections = dict(re.findall(r"^(Args|Returns):\n((?: .*\n?)+)", text, re.MULTILINE))
    yield first_sentence(text) + "\n"
    if with_arguments and "Args" in sections:
        entries = (entry.partition(": ") for entry in re.split(r"\n {4}(?! )", sections["Args"].strip()))
        yield "".join(f"- `{names}`: {first_sentence(meaning)}\n" for names, _, meaning in entries)
    if "Returns" in sections:
        yield f"Returns: {first_sentence(sections['Returns'])}\n"


def field_lines(source: str, node: Definition) -> Iterator[str]:
    """A dataclass's fields, with the comments at the ends of their lines."""
    for member in node.body:
        comment = source.split("\n")[member.lineno - 1].partition("  # ")[2]
        if isinstance(member, ast.AnnAssign) and comment:
            yield f"- `{ast.unparse(member.target)}`: {markdown(comment)}"


def api_page() -> Iterator[str]:
    yield "# Python API\n"
    yield "[Inference](inference.md) has examples, and `help(NAME)` prints each docstring in full.\n"
    for title, entries in API.items():
        yield f"## {title}\n"
        for name, *methods in map(str.split, entries):
            source, node = find(name)
            call = (source, node) if isinstance(node, ast.FunctionDef) else method(source, node, "__init__")
            yield f"### {node.name}\n\n`{name}({parameters(*call)})`\n" if call else f"### {node.name}\n\n`{name}`\n"
            yield from described(node, with_arguments=bool(methods))
            if not call:
                yield "\n".join([*field_lines(source, node), ""])
            for member in methods:
                if (found := method(source, node, member)) is None:
                    raise LookupError(f"{name} has no method {member}")
                yield f"**`{member}({parameters(*found)})`**\n"
                yield from described(found[1], with_arguments=member == "__call__")


def components_page() -> Iterator[str]:
    yield "# Registered components\n"
    yield 'A config names a component as `dict(type="NAME", ...)`, and `help()` gives its arguments. Importing a'
    yield "model's package registers its components and those of `mmground`."
    sections: dict[str, list[str]] = {}
    for module, _, node in definitions():
        for call in node.decorator_list:
            if isinstance(call, ast.Call) and getattr(call.func, "attr", None) == "register_module":
                name = ast.literal_eval(call.args[0]) if call.args else node.name
                summary = main_clause(ast.get_docstring(node) or "")
                sections.setdefault(".".join(module.split(".")[:-1][:2]), []).append(f"- `{name}`: {summary}")
    for package, lines in sorted(sections.items()):
        yield "\n".join([f"\n## {package}\n", *lines])


def pages() -> dict[Path, str]:
    """The text of each page, by its path."""
    lines = {"commands.md": commands_page(), "api.md": api_page(), "components.md": components_page()}
    texts = {name: re.sub(r"\n{3,}", "\n\n", "\n".join([NOTICE, "", *page])).strip() for name, page in lines.items()}
    return {ROOT / "docs" / name: f"{text}\n" for name, text in texts.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, "utf-8", newline="\n")
