"""Train a model. The arguments are those of mmdet's train.py, which `mim train mmdet` runs."""

from mmengine.registry import RUNNERS

from mmground.errors import GroundingError
from mmground.toolkit.cli.scripts import load_config, on_device, parser_for


def main() -> None:
    parser = parser_for("Train a grounding model")
    parser.add_argument("--amp", action="store_true", help="train in mixed precision")
    parser.add_argument("--auto-scale-lr", action="store_true", help="scale the learning rates with the total batch")
    parser.add_argument(
        "--resume", nargs="?", const="auto", help="go on from this checkpoint, or from the work folder's latest"
    )
    args = parser.parse_args()
    cfg = load_config(args)
    if cfg.get("train_cfg") is None:
        raise GroundingError(f"{args.config}: this config is for testing only; it has no `train_cfg`")
    if args.amp:
        cfg.optim_wrapper.update(type="AmpOptimWrapper", loss_scale="dynamic")
    if args.auto_scale_lr:
        if "base_batch_size" not in (cfg.get("auto_scale_lr") or {}):
            raise GroundingError(f"{args.config}: --auto-scale-lr needs `auto_scale_lr.base_batch_size` in the config")
        cfg.auto_scale_lr.enable = True
    if args.resume:
        cfg.resume = True
        cfg.load_from = None if args.resume == "auto" else args.resume
    with on_device(args):
        RUNNERS.build(cfg).train()


if __name__ == "__main__":
    main()
