# Sourced by the other scripts. Goes to the checkout, which is put into .venv by `install_project`.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

install_uv() {
    [ -x .venv/bin/uv ] || { python3 -m venv .venv && .venv/bin/python -m pip install --quiet uv; }
}

# Takes a requirement, and then options for uv.
install_project() {
    install_uv
    UV_PYTHON=.venv/bin/python .venv/bin/uv pip install --quiet --compile-bytecode --editable "$@"
}
