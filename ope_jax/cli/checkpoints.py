"""The user's policy functions, and checkpoints that are read as data and never unpickled."""

import glob
import os
import runpy
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ope_jax.candidates.policies import Policies
from ope_jax.core.errors import InputError, suggest
from ope_jax.logs.formats.archives import open_npz
from ope_jax.logs.formats.files import blame
from ope_jax.logs.formats.table import natural


def load_policies(functions: Sequence[tuple[Path, str]], files: Sequence[Path]) -> tuple[Policies, list[str]]:
    """The candidates and their names. Each function comes with the folder that it is looked for in."""
    if not functions or (files and len(functions) > 1):
        raise InputError(
            "checkpoints need one policy: the function of (parameters, observations) that they fit."
        )
    loaded = [load_function(folder, name) for folder, name in functions]
    if not files:
        return Policies.from_functions(loaded), [name.rpartition(":")[2] for _, name in functions]
    root = os.path.commonpath([file.absolute().parent for file in files])
    names = [
        str(file.absolute().relative_to(root)).removesuffix(file.suffix * file.is_file()) for file in files
    ]
    trees = list(map(load_checkpoint, files))
    for file, tree in zip(files[1:], trees[1:], strict=True):
        if jax.tree.map(np.shape, tree) != jax.tree.map(np.shape, trees[0]):
            raise InputError(f"{file}: Its parameters differ in names or shapes from those of {files[0]}.")
    return Policies.from_checkpoints(loaded[0], trees), names


def load_function(folder: Path, name: str) -> Callable[..., Any]:
    """`name` is FILE.py:NAME or MODULE:NAME, where NAME may have dots, as in net.apply."""
    home, _, attribute = name.rpartition(":")
    if not home:
        raise InputError(f"policy is {name!r}; expected FILE.py:NAME or MODULE:NAME.")
    script = folder / os.path.expanduser(home)
    sys.path.append(
        str((script.parent if home.endswith(".py") else folder).absolute())
    )  # for its own imports
    first, *rest = attribute.split(".")
    try:
        found = runpy.run_path(str(script)) if home.endswith(".py") else vars(import_module(home))
    except Exception as error:
        raise InputError(f"policy {name} cannot be loaded: {type(error).__name__}: {error}") from error
    if first not in found:
        raise InputError(f"{home} has no {first!r}: {suggest(first, [n for n in found if n[0] != '_'])}")
    function = found[first]
    for part in rest:
        function = getattr(function, part, None)
    if not callable(function):
        raise InputError(f"policy {name} is not a function.")
    return function


def find_checkpoints(patterns: Sequence[Path]) -> list[Path]:
    return list(dict.fromkeys(file for pattern in patterns for file in _expand(pattern)))


def _expand(pattern: Path) -> list[Path]:
    if pattern.is_dir() and not _is_orbax(pattern):  # a CheckpointManager's folder, with one for each step
        return sorted(filter(_is_orbax, pattern.iterdir()), key=lambda path: natural(path.name)) or [pattern]
    if pattern.exists():
        return [pattern]
    # Only what follows the last folder that exists is a pattern.
    root = next(folder for folder in pattern.parents if folder.is_dir())
    matches = glob.glob(str(pattern.relative_to(root)), root_dir=root)
    if not matches:
        raise InputError(f"No checkpoint matches {pattern}.")
    return [root / match for match in sorted(matches, key=natural)]


def load_checkpoint(path: Path) -> Any:
    """Nested dicts of arrays, from flax's msgpack, an orbax folder, or an .npz whose names are joined by slashes."""
    with blame(str(path)):
        if path.is_dir():
            tree = _load_orbax(path)
        elif path.suffix.lower() == ".npz":
            tree = {}
            with open_npz(path) as arrays:
                for name in arrays:
                    *groups, leaf = name.split("/")
                    branch = tree
                    for group in groups:
                        branch = branch.setdefault(group, {})
                    branch[leaf] = arrays[name]
        elif path.suffix.lower() in (".pkl", ".pickle", ".pt", ".pth"):
            raise InputError(
                "A checkpoint is a .msgpack file (flax.serialization.to_bytes), an .npz file or an orbax folder. "
                "Pickles are not read, as they run code."
            )
        else:
            from flax.serialization import msgpack_restore

            tree = msgpack_restore(path.read_bytes())
        if not all(np.asarray(leaf).dtype.kind not in "OSU" for leaf in jax.tree.leaves(tree)):
            raise InputError("A checkpoint must hold only numbers.")
    return tree


def _is_orbax(folder: Path) -> bool:
    finished = "orbax-checkpoint-tmp" not in folder.name
    return finished and any((folder / name).is_file() for name in ("_METADATA", "_CHECKPOINT_METADATA"))


def _load_orbax(folder: Path) -> Any:
    """Its tree of arrays; or, if it holds several, a dict of those by name."""
    import orbax.checkpoint as orbax  # which flax brings

    def restore(item: Path) -> Any:
        checkpointer, item = orbax.PyTreeCheckpointer(), item.absolute()
        # As NumPy arrays, so that it opens whatever devices it was saved from.
        stored = checkpointer.metadata(item).item_metadata.tree
        return checkpointer.restore(
            item, restore_args=jax.tree.map(lambda _: orbax.RestoreArgs(restore_type=np.ndarray), stored)
        )

    trees = {
        item.name: restore(item)
        for item in (folder, *sorted(folder.iterdir()))
        if (item / "_METADATA").is_file()
    }
    if not trees:
        raise InputError("This folder holds no orbax checkpoint.")
    return trees if len(trees) > 1 else trees.popitem()[1]
