"""Names cut down to fit a plot or a sentence."""

from collections import Counter
from collections.abc import Sequence
from os.path import commonprefix
from unicodedata import east_asian_width

from ope_jax.core.errors import printable

ROOM = 32  # ordinary letters, in a plot
CONTEXT = 4  # letters kept of what all names share


def shortened(name: str, room: int) -> str:
    """The middle goes, since names often differ only at the end."""
    wide = sum(c in "MWmw@%" or east_asian_width(c) in "WF" for c in name) / max(len(name), 1)
    half = round(room / (2 + 1.2 * wide))
    return name if len(name) <= 2 * half else f"{name[: half - 1]}…{name[-half:]}"


def labels(names: Sequence[str]) -> list[str]:
    """Short, and still distinct. A sweep's long names first lose the start and end that they all share."""
    names = [printable(name) for name in names]
    if len(names) > 1 and max(map(len, names)) > ROOM:
        for _ in ("start", "end"):
            cut = len(commonprefix(names)) - CONTEXT  # noqa: RUF071 (these are names, not paths)
            names = [(f"…{name[cut:]}" if cut > 1 else name)[::-1] for name in names]
    short = [shortened(name, ROOM) for name in names]
    counts = Counter(short)
    return [name if counts[name] == 1 else f"{name} [{k}]" for k, name in enumerate(short)]
