"""`mmground baseline`: extract each caption's noun phrases, then ground each alone."""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from tqdm import tqdm

from mmground.errors import GroundingError
from mmground.formats import Records
from mmground.formats.predictions import Predictions, to_line, write_predictions
from mmground.toolkit.cli import data_options
from mmground.toolkit.cli.model_options import add_trust
from mmground.toolkit.cli.output_options import add_overwrite, input_files
from mmground.toolkit.outputs import Output
from mmground.toolkit.two_stage import extractors, referrers


def add_arguments(parser: argparse.ArgumentParser) -> None:
    data_options.add_source_arguments(parser)
    parser.add_argument(
        "--referrer",
        required=True,
        metavar="gold|MODEL",
        help="gold for GoldREC, or a referring model: a config, or resc-tiny",
    )
    parser.add_argument("--weights", metavar="FILE", help="the model's checkpoint")
    first_stage = parser.add_mutually_exclusive_group()
    first_stage.add_argument(
        "--extractor",
        choices=("spacy", "given"),
        help="spaCy's noun chunks (the default), or the data set's own phrases",
    )
    first_stage.add_argument("--phrases", type=Path, metavar="FILE", help='lines of {"id", "phrases"} from any tool')
    parser.add_argument("--spacy-model", default=extractors.SPACY_MODEL, help="a name or a folder (%(default)s)")
    parser.add_argument("--device", help="such as cpu or cuda:0")
    add_trust(parser)
    parser.add_argument("--batch-size", type=data_options.positive_integer, default=16, help="phrases at once (16)")
    parser.add_argument("--out", type=Path, required=True, metavar="PRED.jsonl", help="the predictions file to write")
    add_overwrite(parser)
    data_options.add_view_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if args.referrer == "gold" and args.weights:
        raise GroundingError("GoldREC reads the ground truth and takes no --weights")
    records = data_options.read_viewed(args)
    output = Output.file(args.out, "baseline", args.overwrite, input_files(args, records))
    extract = _extractor(args, records)
    samples = ((record, extract(record)) for record in tqdm(records, unit=" samples", disable=None))
    predictions: Iterator[Predictions]
    if args.referrer == "gold":
        predictions = (referrers.gold_rec(record, phrases) for record, phrases in samples)
    else:
        from mmground.toolkit.inference.inferencer import GroundingInferencer

        inferencer = GroundingInferencer(args.referrer, args.weights, args.device, trust=args.trust)
        predictions = referrers.referred(inferencer, samples, args.batch_size)
    given = args.extractor == "given"
    lines = (
        to_line(replace(item, uses_given_phrases=given), record["text"])
        for item, record in zip(predictions, records, strict=True)
    )
    with output.replacing() as path:
        write_predictions(path, lines)
    print(f"Wrote the predictions for {len(records):,} samples to {args.out}")
    return 0


def _extractor(args: argparse.Namespace, records: Records) -> extractors.Extractor:
    if args.phrases is not None:
        return extractors.file_extractor(args.phrases, records)
    return extractors.given_phrases if args.extractor == "given" else extractors.spacy_extractor(args.spacy_model)
