"""The `raylance` command, and its demo."""
