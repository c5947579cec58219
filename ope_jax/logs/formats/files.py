"""Finding, unpacking and blaming files."""

import bz2
import gzip
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import duckdb

from ope_jax.core.errors import InputError, optional
from ope_jax.logs.formats.table import natural

KINDS = {
    **dict.fromkeys((".csv", ".tsv", ".txt"), "csv"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson", ".dsjson"), "json"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".h5", ".hdf5"), "hdf5"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    ".npz": "npz",
}
COMPRESSIONS = (".gz", ".bz2", ".xz", ".zip", ".zst")
MAX_BYTES = 32 * 2**30
MAX_EXPANSION = 500
FREE_BYTES = 256 * 2**20  # a file may always unpack to this much
MAX_LINE_BYTES = 256 * 2**20
EDITABLE_BYTES = 16 * 2**20  # larger files are written by programs, and go to the parser as they are

_UNREADABLE = (
    *(OSError, EOFError, ValueError, TypeError, LookupError, RecursionError),
    *(zlib.error, lzma.LZMAError, zipfile.BadZipFile, duckdb.Error),
)


@contextmanager
def blame(name: str) -> Iterator[None]:
    """Put a file's name on whatever goes wrong while it is read."""
    try:
        yield
    except InputError as error:
        if str(error).startswith(f"{name}: "):
            raise
        raise InputError(f"{name}: {error}") from None
    except UnicodeDecodeError:
        raise InputError(f"{name}: This is not UTF-8 text. Save it again as UTF-8.") from None
    except duckdb.InterruptException:
        raise KeyboardInterrupt from None
    except _UNREADABLE as error:
        # What DuckDB says after the cause is advice about its own options.
        cause = str(error).split("Possible ")[0].split("\n\n")[0].split("Try ")[0]
        cause = re.sub(r'^[\w ]+ Error: | in file "[^"]*"', "", " ".join(cause.split()))
        raise InputError(f"{name}: It cannot be read. {cause[:500]}") from error


def kind_of(path: Path) -> str | None:
    plain = path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path
    return KINDS.get(plain.suffix.lower())


def files_in(folder: Path) -> list[Path]:
    """Every log file below `folder`, in order, without the markers and notes that writers leave there."""
    found = []
    for parent, folders, names in os.walk(folder, onerror=_raise, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "_"))]
        notes = (".", "_", "readme", "license", "licence")
        found += [Path(parent, name) for name in names if not name.lower().startswith(notes)]
    if not found:
        raise InputError(f"{folder}: The folder holds no log files.")
    return sorted(found, key=lambda path: natural(str(path)))


def _raise(error: OSError) -> None:
    raise InputError(f"{error.filename}: It cannot be read. {error.strerror}.")


def require_size(unpacked: int, stored: int) -> None:
    limit = min(MAX_BYTES, max(FREE_BYTES, MAX_EXPANSION * stored))
    if unpacked > limit:
        raise InputError(
            f"It unpacks to more than {limit / 2**20:,.0f} MB, the limit for a file of its size. "
            "Unpack it yourself, or save it as Parquet."
        )


@contextmanager
def unpacked(path: Path) -> Iterator[Path]:
    """`path`, or a temporary file with what it decompresses to."""
    if path.suffix.lower() not in COMPRESSIONS:
        yield path
        return
    stored = path.stat().st_size
    with TemporaryDirectory(prefix="ope-jax-") as folder:
        plain = Path(folder, path.stem)
        with _decompressor(path) as source, plain.open("wb") as target:
            while block := source.read(2**22):
                require_size(target.tell() + len(block), stored)
                target.write(block)
        yield plain


def _decompressor(path: Path) -> Any:
    suffix = path.suffix.lower()
    if suffix == ".zst":
        return optional("pyarrow", "frames").input_stream(str(path), compression="zstd")
    if suffix != ".zip":
        return {".gz": gzip, ".bz2": bz2, ".xz": lzma}[suffix].open(path)
    with zipfile.ZipFile(path) as archive:
        members = [name for name in archive.namelist() if not name.startswith("__MACOSX")]
        if len(members) != 1:
            raise InputError(f"The archive holds {len(members)} files; unpack it and give the folder.")
        return archive.open(members[0])


@contextmanager
def tidied(path: Path) -> Iterator[Path]:
    """Text without what editors leave and DuckDB refuses: mixed line ends, lines of spaces, a BOM in JSON."""
    if path.stat().st_size > EDITABLE_BYTES:
        yield path
        return
    text = path.read_text("utf-8-sig")
    if not text.strip():
        raise InputError("The log is empty: the file holds nothing.")
    with TemporaryDirectory(prefix="ope-jax-") as folder:
        tidy = Path(folder, "log")
        tidy.write_bytes(re.sub(r"\n[ \t]+(?=\n|$)", "\n", text).encode())
        yield tidy
