#!/usr/bin/env bash
# Set up .venv, then run ruff, import-linter, mypy, the build of the site and pytest. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/setup_venv.sh"

python -m ruff check .
python -m ruff format --check .
python -c "from importlinter.cli import lint_imports_command; lint_imports_command()" --no-cache
python -m mypy
python -m mkdocs build --strict
OMP_NUM_THREADS=1 python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile "$@"
