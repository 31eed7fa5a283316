"""`mmground check-data`: count a data set and list its problems."""

import argparse
import json
from collections import Counter
from dataclasses import asdict
from pathlib import Path

from mmground.formats.audit import Audit, audit
from mmground.formats.records import Source
from mmground.toolkit.cli.data_options import add_source_arguments, image_folders, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    meaning = "annotations or an image list that must share no image with DATA; repeatable"
    parser.add_argument("--against", action="append", default=[], type=Path, metavar="OTHER", help=meaning)
    parser.add_argument("--no-images", action="store_true", help="do not look at the images")
    parser.add_argument("--strict", action="store_true", help="exit with 1 if there is any problem")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    others = {str(path): {"ann_file": path} if path.is_dir() else path.absolute() for path in args.against}
    report = audit(Source(args.data, args.split, image_folders(args)), others, not args.no_images)
    if args.json:
        summary = {
            **report.counts,
            "phrase_types": dict(report.phrase_types.most_common()),
            "format": report.format,
            "classes": list(report.classes),
            "by_class": {n: {"boxes": report.class_boxes[n], "images": report.class_images[n]} for n in report.classes},
            "notes": report.notes,
            "images_checked": report.images_checked,
            "compared_with": report.compared_with,
            "problems": [asdict(problem) for problem in report.problems],
        }
        print(json.dumps(summary))
    else:
        print("\n".join(map(printable, _describe(report, args))))
    return int(args.strict and bool(report.problems))


def _describe(report: Audit, args: argparse.Namespace) -> list[str]:
    """The problems come first, so that the summary stays on the screen."""
    lines = [f"{problem.kind}: {problem}" for problem in report.problems]
    lines += ["", f"{args.data} ({report.format})"] if lines else [f"{args.data} ({report.format})"]
    lines += [f"  {name.replace('_', ' '):<28}{count:>10,}" for name, count in report.counts.items()]
    lines += [f"  {'type ' + name:<28}{count:>10,}" for name, count in report.phrase_types.most_common()]
    lines += ["", f"  {'class':<28}{'boxes':>10}{'images':>10}"] if report.classes else []
    lines += [f"  {n:<28}{report.class_boxes[n]:>10,}{report.class_images[n]:>10,}" for n in report.classes]
    lines += report.notes
    if not report.images_checked:
        lines.append("The images were not checked" + ("." if args.no_images else "; give their folder with --images."))
    if report.compared_with:
        lines.append(f"Looked for shared images in {', '.join(report.compared_with)}.")
    kinds = ", ".join(f"{count:,} {kind}" for kind, count in Counter(p.kind for p in report.problems).most_common())
    return [*lines, f"Problems: {kinds}." if kinds else "No problems."]
