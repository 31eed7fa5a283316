"""`mmground predict`: run a model over a data set, into a file that `mmground eval` scores."""

import argparse
import sys
from pathlib import Path

from mmground.errors import GroundingError, counted
from mmground.toolkit.cli import data_options, model_options
from mmground.toolkit.cli.output_options import add_overwrite, input_files
from mmground.toolkit.outputs import Output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "After an interruption, the same command goes on from PRED.partial."
    data_options.add_source_arguments(parser)
    data_options.add_view_arguments(parser)
    group = data_options.option_group(parser, "output")
    group.add_argument("--out", type=Path, required=True, metavar="PRED", help="the JSONL file to write")
    group.add_argument("--restart", action="store_true", help="discard what an interrupted run has left")
    add_overwrite(parser)
    model_options.add_model_arguments(parser)
    model_options.add_batch_size(parser)
    model_options.add_candidates(parser)
    model_options.add_steps(parser, for_videos=False)


def run(args: argparse.Namespace) -> int:
    steps, records = model_options.given_steps(args), data_options.read_viewed(args)
    output = Output.file(args.out, "predict", args.overwrite, input_files(args, records))
    candidates = model_options.given_candidates(args)
    with model_options.logs_on_stderr():
        inferencer = model_options.load_inferencer(args, show_progress=True)

        from mmground.toolkit.inference.dataset_runs import predict_records

        skipped: list[GroundingError] = []
        on_bad = (lambda _, error: skipped.append(error)) if args.skip_bad_samples else None
        try:
            resumed = predict_records(
                inferencer, records, output, args.batch_size, args.restart, on_bad, steps, candidates
            )
        except KeyboardInterrupt:
            print(f"Interrupted. The same command goes on from {args.out}.partial", file=sys.stderr)
            raise
    if skipped:
        summary = f"Skipped {counted(len(skipped), 'sample')}; each has no predictions and counts as a miss"
        print(data_options.printable(f"{summary}; the first is {skipped[0]}"), file=sys.stderr)
    earlier = f", {resumed:,} of them from an earlier run" if resumed else ""
    print(data_options.printable(f"Wrote the predictions of {counted(len(records), 'sample')} to {args.out}{earlier}"))
    return 0
