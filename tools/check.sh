#!/usr/bin/env bash
# Set up .venv, then run ruff, mypy and pytest. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/setup_venv.sh"

python -m ruff check .
python -m ruff format --check .
python -m mypy
python -m pytest "$@"
