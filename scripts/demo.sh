#!/usr/bin/env bash
# Install raylance into .venv, and run its demo. Needs only Python 3.11 or later.
source "$(dirname "$0")/setup.sh"

install_project .
exec .venv/bin/raylance demo "$@"
