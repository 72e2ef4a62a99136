# Sourced by the other scripts. Goes to the checkout, which is put into .venv by `install_project`.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

install_project() {
    [ -x .venv/bin/uv ] || { python3 -m venv .venv && .venv/bin/python -m pip install --quiet uv; }
    .venv/bin/uv pip install --quiet --compile-bytecode --python .venv/bin/python --editable "$1"
}
