#!/usr/bin/env bash
# Install raylance into .venv, then lint, type-check and test it. Arguments go to pytest.
source "$(dirname "$0")/setup.sh"

install_project ".[dev]"
.venv/bin/ruff check .
.venv/bin/ruff format --check .
.venv/bin/mypy
.venv/bin/lint-imports --no-cache
# A third process, since tests of clusters and stores mostly wait.
exec .venv/bin/pytest --numprocesses=3 --dist=loadfile "$@"
