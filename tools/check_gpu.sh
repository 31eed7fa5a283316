#!/usr/bin/env bash
# Check both papers' models on this machine's GPUs, and print their speed and peak memory. --help lists the options.
set -euo pipefail
source "$(dirname "$0")/find_python.sh"

export HF_HUB_OFFLINE=1
if ! "$PYTHON" -c "import mmground" 2>/dev/null; then # a checkout that is not installed
    projects=$(cd "$(dirname "$0")/../projects" && pwd) start_up=$PWD/work_dirs/check_gpu_start_up
    mkdir -p "$start_up"
    cp "$projects/mmground.pth" "$start_up/sitecustomize.py" # Python runs a .pth file only in site-packages
    export PYTHONPATH=$projects:$start_up${PYTHONPATH:+:$PYTHONPATH}
fi
PYTHON=$PYTHON exec "$PYTHON" "$(dirname "$0")/check_gpu.py" "$@"
