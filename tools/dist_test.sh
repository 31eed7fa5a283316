#!/usr/bin/env bash
# Run test.py with RANKS processes on this machine: one for each GPU, or on the CPU where there is none.
# For several machines, run it on each with NNODES, NODE_RANK, MASTER_ADDR and optionally PORT.
set -euo pipefail
if (($# < 3)); then
    echo "usage: $0 CONFIG CHECKPOINT RANKS [arguments of test.py]" >&2
    exit 2
fi
source "$(dirname "$0")/find_python.sh"

exec "$PYTHON" -m torch.distributed.run \
    --nnodes="${NNODES:-1}" --node_rank="${NODE_RANK:-0}" --nproc_per_node="$3" \
    --master_addr="${MASTER_ADDR:-127.0.0.1}" --master_port="${PORT:-29500}" \
    "$(dirname "$0")/test.py" "$1" "$2" --launcher pytorch "${@:4}"
