"""Writing a file so that it is never seen half-written."""

import os
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from ope_jax.core.errors import InputError


def check_writable(target: Path) -> None:
    path = target.resolve()
    if path.exists() and any(_is_stream(path, number) for number in range(3)):
        raise InputError(
            f"{target} is this command's own input or output, and would be replaced. Use --json to print it."
        )
    if (
        (path.exists() and not path.is_file())
        or target.parent.resolve() == Path("/dev/fd").resolve()  # a file that the shell has opened
        or not path.parent.is_dir()
        or not os.access(path.parent, os.W_OK)
    ):
        raise InputError(f"{target} cannot be written: it must be a file in a folder that you may write to.")


def _is_stream(path: Path, number: int) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(number))
    except OSError:  # it is closed
        return False


def write_whole(target: Path, text: str) -> None:
    """`target` appears complete or not at all. A file that it replaces keeps its permissions."""
    check_writable(target)
    target = target.resolve()
    with TemporaryDirectory(prefix=".ope-jax-", dir=target.parent) as folder:
        draft = Path(folder, target.name)
        draft.write_text(text, "utf-8")
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
