# Sourced by the launch scripts. PYTHON becomes, unless it is set, the active interpreter if that has mmground,
# or else the one in the checkout's .venv.
if [[ -z ${PYTHON:-} ]]; then
    PYTHON=$(command -v python || command -v python3)
    checkout_python="$(dirname "${BASH_SOURCE[0]}")/../.venv/bin/python"
    if [[ -x $checkout_python ]] && ! "$PYTHON" -c "import mmground" 2>/dev/null; then
        PYTHON=$checkout_python
    fi
fi
