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
    **dict.fromkeys((".vw", ".dat"), "vw"),
    ".npz": "npz",
}
# A folder with one of these keeps files that are no longer part of it.
VERSIONED = {
    "_delta_log": ("Delta Lake", "deltalake.DeltaTable(path).to_pyarrow_table()"),
    ".hoodie": ("Hudi", "its own reader"),
    "metadata/*.metadata.json": ("Iceberg", "pyiceberg's table.scan().to_arrow()"),
}
NOT_LOGS = (".", "_", "readme", "license", "licence")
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
        for mark, (kind, reader) in VERSIONED.items():
            if any(Path(parent).glob(mark)):
                raise InputError(
                    f"{parent} is a {kind} table, which is not read: it keeps files that have been superseded. "
                    f"Load it with {reader}, and pass that or save it as Parquet."
                )
        folders[:] = [name for name in folders if not name.startswith((".", "_"))]
        found += [Path(parent, name) for name in names if not name.lower().startswith(NOT_LOGS)]
    if not found:
        raise InputError(f"{folder}: The folder holds no log files.")
    return sorted(found, key=lambda path: natural(str(path)))


def members_of(archive: Path) -> list[str]:
    """The log files in a zip, as `files_in` would find them."""
    with zipfile.ZipFile(archive) as opened:
        entries = [each for each in opened.infolist() if not each.is_dir()]
    require_size(sum(each.file_size for each in entries), archive.stat().st_size)
    paths = [Path(each.filename) for each in entries]
    if any(folder in VERSIONED for path in paths for folder in path.parts):
        raise InputError(
            "It holds a table with versions, such as Delta Lake's. Load that with its own reader."
        )
    shown = (path for path in paths if not any(folder.startswith((".", "_")) for folder in path.parts[:-1]))
    found = [path.as_posix() for path in shown if not path.name.lower().startswith(NOT_LOGS)]
    if not found:
        raise InputError("The archive holds no log files.")
    return sorted(found, key=natural)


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
def unpacked(path: Path, member: str = "") -> Iterator[Path]:
    """`path`, or a temporary file with what it, or that `member` of it, decompresses to."""
    if path.suffix.lower() not in COMPRESSIONS:
        yield path
        return
    stored = path.stat().st_size
    with TemporaryDirectory(prefix="ope-jax-") as folder:
        plain = Path(folder, path.stem)
        with _decompressor(path, member) as source, plain.open("wb") as target:
            while block := source.read(2**22):
                require_size(target.tell() + len(block), stored)
                target.write(block)
        yield plain


def _decompressor(path: Path, member: str) -> Any:
    suffix = path.suffix.lower()
    if suffix == ".zst":
        return optional("pyarrow", "frames").input_stream(str(path), compression="zstd")
    if suffix != ".zip":
        return {".gz": gzip, ".bz2": bz2, ".xz": lzma}[suffix].open(path)
    with zipfile.ZipFile(path) as archive:
        return archive.open(member)


@contextmanager
def tidied(path: Path) -> Iterator[Path]:
    """Text without what editors leave and DuckDB refuses: mixed line ends, lines of spaces, a BOM in JSON."""
    if path.stat().st_size > EDITABLE_BYTES:
        yield path
        return
    raw = path.read_bytes()
    if raw.isascii() and raw[-2:].strip() and b"\r" not in raw and not re.search(rb"\n[ \t]", raw):
        yield path
        return
    text = path.read_text("utf-8-sig")
    if not text.strip():
        raise InputError("The log is empty: the file holds nothing.")
    with TemporaryDirectory(prefix="ope-jax-") as folder:
        tidy = Path(folder, "log")
        tidy.write_bytes(re.sub(r"\n[ \t]+(?=\n|$)", "\n", text).encode())
        yield tidy
