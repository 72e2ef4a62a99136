"""The words that a full-text index makes of a text."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import lance


def tokenizer(settings: Mapping[str, Any]) -> Callable[[str], list[str]]:
    """From an index's details, as Lance describes them."""
    known = inspect.signature(lance.tokenize).parameters.keys()
    options = {name: settings[name] for name in known & settings.keys()}
    return lambda text: [token.text for token in lance.tokenize(text, **options)]
