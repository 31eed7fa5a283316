#!/usr/bin/env bash
# Check both papers' models on this machine's GPUs, and print their speed and peak memory. --help lists the options.
set -euo pipefail
source "$(dirname "$0")/find_python.sh"

PYTHON=$PYTHON exec "$PYTHON" "$(dirname "$0")/check_gpu.py" "$@"
