"""`mmground doctor`: name the stack, list the active workarounds, and say how to fix what is broken."""

import argparse
import contextlib
import importlib
import json
import platform
import sys
import warnings
from dataclasses import asdict
from typing import Any

from mmground import __version__
from mmground.toolkit.cli import stack_checks

_REMEDIES = {
    "missing_ops": "stands in for mmcv's compiled ops",
    "safe_globals": "lets torch's safe loader read mmengine's checkpoints",
    "old_loader": "reads checkpoints safely below torch 2.6",
    "cpu_ranks": "runs several ranks over gloo without a GPU",
    "allocator": "keeps large blocks in glibc's heap during a CPU run",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        report = examine()
    print(json.dumps(report, indent=2) if args.json else _as_text(report))
    return 1 if report["problems"] else 0


def examine() -> dict[str, Any]:
    """The whole report. The device and the remedies are known only when the stack imports."""
    versions = stack_checks.installed_versions()
    problems = stack_checks.version_problems(versions)
    device, remedies = None, {}
    if failure := stack_checks.first_import_problem():
        problems = problems or [failure]  # a known clash explains the failure better
    else:
        device = importlib.import_module("mmengine.device").get_device()
        remedies = {name: importlib.import_module(f"mmground.compat.{name}").is_needed() for name in _REMEDIES}
        remedies["allocator"] &= remedies["cpu_ranks"]  # the runner applies it on a CPU only
    if remedies and (late := stack_checks.start_up_problem()):
        problems.append(late)
    return {
        "stack": stack_checks.stack_name(versions),
        "versions": {"mmground": __version__, "python": platform.python_version(), **versions},
        "device": device,
        "remedies": remedies,
        "problems": [asdict(problem) for problem in problems],
    }


def _as_text(report: dict[str, Any]) -> str:
    lines = [f"Stack: {report['stack']}", *(f"  {name:<18} {version}" for name, version in report["versions"].items())]
    if report["device"]:
        lines += [f"Device: {report['device']}", "Workarounds:"]
    for name, is_active in report["remedies"].items():
        lines.append(f"  {name:<13} {'active' if is_active else 'not needed':<11} {_REMEDIES[name]}")
    for problem in report["problems"]:
        lines += [f"Problem: {problem['cause']}", f"  Fix it with: {problem['fix']}"]
    return "\n".join(lines if report["problems"] else [*lines, "No problems found."])
