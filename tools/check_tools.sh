#!/usr/bin/env bash
# Test the files of `mmground label` with Datumaro's importers and a Label Studio server on the loopback. Each tool gets
# an environment of its own under build/. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/setup_venv.sh"

for tool in datumaro==1.13.12 label-studio==1.23.2; do
    [[ -d build/${tool%==*} ]] || python -m venv "build/${tool%==*}"
    "build/${tool%==*}/bin/python" -m pip install --quiet "$tool"
done
export MMGROUND_DATUMARO="$PWD/build/datumaro/bin/python" MMGROUND_LABEL_STUDIO="$PWD/build/label-studio/bin/label-studio"
python -m pytest tests/cli/test_label.py tests/cli/test_label_studio.py -k "datumaro or label_studio" "$@"
