# Sourced by quickstart.sh and check.sh: makes .venv in the checkout, installs into it with pip, activates it and
# changes to the checkout. A second run does nothing unless the dependencies have changed.
#   PYTHON   the interpreter to start from (default: python3)
#   TORCH    the PyTorch to install when neither .venv nor that interpreter has one (default: torch==2.13.0)
cd "$(dirname "${BASH_SOURCE[0]}")/.."

torch_field() { # INTERPRETER EXPRESSION: a fact about its PyTorch, or nothing when it has none
    "$1" -c "import importlib.metadata as m; torch = m.distribution('torch'); print($2)" 2>/dev/null || true
}

install_mmground() {
    local base=${PYTHON:-python3} python=.venv/bin/python folder version
    if ! "$python" -m pip --version >/dev/null 2>&1; then
        "$base" -c "import sys; sys.exit(sys.version_info < (3, 10) and 'mmground needs Python 3.10 or later; set PYTHON')"
        "$base" -m venv .venv
    fi
    if [[ -z $(torch_field "$python" torch.version) && $("$base" -V) == $("$python" -V) ]]; then
        folder=$(torch_field "$base" "torch.locate_file('')")
        if [[ -n $folder ]]; then # .venv sees that environment's packages after its own, and pip never changes them
            echo "Keeping the PyTorch in $folder"
            echo "$folder" >"$("$python" -c "import sysconfig; print(sysconfig.get_path('purelib'))")/your_torch.pth"
        fi
    fi
    version=$(torch_field "$python" torch.version)
    local torch=${TORCH:-torch==2.13.0}
    [[ -z $version ]] || torch="torch==$version"
    # One pip call: resolved alone, openmim takes an openxlab that downgrades what torch and the hub need.
    "$python" -m pip install --disable-pip-version-check "$torch" --editable ".[dev]"
    if [[ ! -e .venv/bin/mim ]]; then # openmim came with your PyTorch, and its own `mim` would start that interpreter
        printf '#!/bin/sh\nexec "$(dirname "$0")/python" -m mim "$@"\n' >.venv/bin/mim
        chmod +x .venv/bin/mim
    fi
}

installed="$PWD $(cat setup.py pyproject.toml projects/mmground.pth | cksum)"
if [[ ! -x .venv/bin/python || $(cat .venv/.mmground-installed 2>/dev/null) != "$installed" ]]; then
    install_mmground
    echo "$installed" >.venv/.mmground-installed
fi
export VIRTUAL_ENV="$PWD/.venv" PATH="$PWD/.venv/bin:$PATH"
unset PYTHON
