#!/usr/bin/env bash
# Check both papers' models on this machine's GPUs, and print their speed and peak memory. --help lists the options.
set -euo pipefail
source "$(dirname "$0")/find_python.sh"

export HF_HUB_OFFLINE=1
if ! "$PYTHON" -c "import mmground" 2>/dev/null; then # a checkout that is not installed
    PYTHONPATH=$(cd "$(dirname "$0")/../projects" && pwd)${PYTHONPATH:+:$PYTHONPATH}
    export PYTHONPATH
fi
PYTHON=$PYTHON exec "$PYTHON" "$(dirname "$0")/check_gpu.py" "$@"
