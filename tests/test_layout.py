"""Imports go one way, interfaces hide what is behind them, and the pure layer stays light."""

import ast
import doctest
import inspect
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import ope_jax

LAYERS = "core candidates estimators inference pure models logs worlds report evaluation cli".split()  # noqa: SIM905
PACKAGE = Path(ope_jax.__file__).parent
TREES = {path.relative_to(PACKAGE): ast.parse(path.read_text("utf-8")) for path in PACKAGE.glob("*/**/*.py")}


def nodes(kind, folder=None):
    """In the package, or in one folder of it."""
    for path, tree in TREES.items():
        if folder in (None, path.parts[0]):
            yield from ((path, node) for node in ast.walk(tree) if isinstance(node, kind))


def test_a_folder_imports_only_from_those_before_it():
    assert {path.parts[0] for path in TREES} == set(LAYERS)
    for path, node in nodes(ast.ImportFrom):
        if (node.module or "").startswith("ope_jax."):
            assert LAYERS.index(node.module.split(".")[1]) <= LAYERS.index(path.parts[0]), (path, node.module)


@pytest.mark.parametrize("folder", ["candidates", "models"])
def test_no_other_folder_tests_for_a_class_of_this_one(folder):
    hidden = {node.name for _, node in nodes(ast.ClassDef, folder)} - {"Batch", "Training"}
    for path, call in nodes(ast.Call):
        if path.parts[0] != folder and getattr(call.func, "id", "") == "isinstance":
            assert not hidden & {getattr(node, "id", "") for node in ast.walk(call.args[1])}, (
                path,
                call.lineno,
            )


def test_a_class_name_means_one_thing():
    names = [node.name for _, node in nodes(ast.ClassDef)]
    names += [
        node.target.id
        for _, node in nodes(ast.AnnAssign)
        if getattr(node.annotation, "id", "") == "TypeAlias"
    ]
    assert [name for name, count in Counter(names).items() if count > 1] == []


def test_the_developers_guide_names_every_file_of_evaluation():
    guide = (PACKAGE.parent / "docs" / "development.md").read_text("utf-8")
    assert [p.name for p in TREES if p.parts[0] == "evaluation" and f"`{p.name}`" not in guide] == [
        "__init__.py"
    ]


@pytest.mark.parametrize("name", ope_jax.__all__)
def test_a_public_name_is_in_the_manual_with_its_arguments_and_an_example_that_runs(name):
    public = getattr(ope_jax, name)
    assert f"`{name}" in (PACKAGE.parent / "docs" / "api.md").read_text("utf-8")
    if name not in ("Verdict", "InputError", "Running", "Learner", "Fitted"):  # which are not called
        listed = public.__doc__.partition("Args:")[2]
        assert [each for each in inspect.signature(public).parameters if each not in listed] == []
    example = doctest.DocTestParser().get_doctest(public.__doc__, {"ope": ope_jax, "np": np}, name, None, 0)
    failed, tried = doctest.DocTestRunner().run(example)
    assert tried and not failed


def test_the_pure_layer_and_trainer_need_no_file_library():
    program = (
        "import sys; sys.modules.update(dict.fromkeys(['duckdb', 'pyarrow', 'pandas', 'h5py', 'matplotlib']))\n"
        "import ope_jax as ope; ope.estimate, ope.score, ope.fit_q, ope.evaluate\n"
        "import benchmarks.device"
    )
    assert subprocess.run([sys.executable, "-c", program], cwd=PACKAGE.parent).returncode == 0
