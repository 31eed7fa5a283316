"""Write the trained part of a checkpoint as safetensors, without the keys that its config declares missing."""

import argparse

from mmengine.config import Config
from safetensors.torch import save

from mmground.files import atomic_path
from mmground.models.weights import read_checkpoint


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("checkpoint")
    parser.add_argument("out", help="a .safetensors file")
    args = parser.parse_args()
    left_out = tuple(Config.fromfile(args.config).get("weight_keys", {}).get("missing", ()))
    state = read_checkpoint(args.checkpoint)["state_dict"]
    trained = {key: value.contiguous() for key, value in state.items() if not key.startswith(left_out)}
    with atomic_path(args.out) as path:
        path.write_bytes(save(trained))


if __name__ == "__main__":
    main()
