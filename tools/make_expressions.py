"""Write the training files of an open model's rounds. This also fills the feature cache with their photographs."""

import argparse
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from mmengine.config import DictAction

from mmground.compat import allocator
from mmground.errors import report_errors_briefly
from mmground.formats import read_records
from mmground.formats.records import rows_by_key
from mmground.formats.text_files import write_json_lines
from mmground.toolkit.model_zoo.loading import build_model, choose_device, load_config
from mmground.utils.catalog import bundled_file
from training_texts.expressions import Words, Writer, expressions_line
from training_texts.pseudo_labels import photographs
from training_texts.requests import RequestWriter
from training_texts.scenes import boxed_items, captioned_items, has_rivals, scene_of

PER_SAMPLE = 16


def lines(model: Any, cfg: Any, dataset: Any, known: dict[str, Any], words: Words, count: int) -> Iterator[Any]:
    """`known` holds the captions and the items of each photograph."""
    (finder, rounds), captions = model.chooser, {path: records for path, (records, _) in known.items()}
    for path, (fields, photograph, keys) in zip(known, photographs(model, cfg, dataset, captions), strict=True):
        colours = dict(zip(finder.colours, (finder.probes[-len(finder.colours) :].cpu() @ keys).numpy(), strict=True))
        scene, name = scene_of(known[path][1], photograph, colours), Path(path).stem
        for number in range(count):
            seeds = [f"{name} {number} {n}" for n in range(PER_SAMPLE)]
            line = expressions_line(scene, words, photograph.size, seeds, RequestWriter if rounds.members else Writer)
            if line["phrases"]:
                yield {"id": f"{name}_{number}", **fields, **line}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="resc-open", help="its `expressions` say what to read (default: resc-open)")
    parser.add_argument("--cfg-options", nargs="+", action=DictAction, metavar="KEY=VALUE")
    args = parser.parse_args()
    report_errors_briefly()
    allocator.keep_large_blocks()
    cfg = load_config(args.config, args.cfg_options, for_training=True)
    cfg.model.pop("second_look", None)
    model, flickr, everyday = build_model(cfg).to(choose_device()), cfg.expressions.flickr, cfg.expressions.everyday
    model.chooser[0].encode_words(model.text_neck)

    records = read_records(flickr.root, flickr.split)
    by_image = rows_by_key(record["img_path"] for record in records)
    captions = ((path, [records[row] for row in rows]) for path, rows in by_image.items())
    described = ((path, (texts, captioned_items(texts))) for path, texts in captions)
    with_rivals = dict(islice((pair for pair in described if has_rivals(pair[1][1])), flickr.images))
    listed = set(bundled_file("everyday.txt").read_text().split())
    boxed = read_records(everyday.annotations, images=everyday.root)
    labelled = {each["img_path"]: ([], boxed_items(each)) for each in boxed if Path(each["img_path"]).name in listed}
    items = [item for known in (with_rivals, labelled) for _, found in known.values() for item in found]
    words = Words.of(items, model.chooser[0].colours)
    for dataset, known, source in zip(
        cfg.train_dataloader.dataset.datasets, (with_rivals, labelled), (flickr, everyday), strict=True
    ):
        write_json_lines(dataset.ann_file, lines(model, cfg, dataset, known, words, source.samples))


if __name__ == "__main__":
    main()
