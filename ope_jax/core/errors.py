"""The one error that bad input raises."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib import import_module
from typing import Any


class InputError(ValueError):
    """Input that cannot be used. The message names the cause and the place.

    >>> try:
    ...     ope.read({"rewrd": [1], "behavior_prob": [0.5]})
    ... except ope.InputError as error:
    ...     print(str(error)[:61])
    The table: There is no column 'reward', but there is 'rewrd'.
    """


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of a message about a misspelt name: the nearest known one, or else all of them."""
    names = list(known)
    near = get_close_matches(word, names, n=1)
    return f"did you mean {near[0]!r}?" if near else f"choose from {', '.join(names)}."


def optional(module: str, extra: str) -> Any:
    """Import a library that comes with one of the package's extras."""
    try:
        return import_module(module)
    except ImportError:
        library = module.partition(".")[0]
        raise InputError(
            f'This needs {library}: pip install {library}, or in the checkout pip install ".[{extra}]"'
        ) from None


def printable(text: str) -> str:
    """Names come from files: control characters in them must not drive the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
