"""Imports go one way, and the pure layer stays light."""

import ast
import subprocess
import sys
from pathlib import Path

import ope_jax

LAYERS = [
    "core",
    "candidates",
    "estimators",
    "inference",
    "pure",
    "models",
    "logs",
    "worlds",
    "report",
    "evaluation",
    "cli",
]
PACKAGE = Path(ope_jax.__file__).parent


def test_a_folder_imports_only_from_those_before_it():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(LAYERS)
    for path in PACKAGE.glob("*/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("ope_jax."):
                assert LAYERS.index(node.module.split(".")[1]) <= LAYERS.index(
                    path.relative_to(PACKAGE).parts[0]
                ), (
                    path,
                    node.module,
                )


def test_every_public_name_loads_and_is_documented():
    manual = (PACKAGE.parent / "docs" / "api.md").read_text(encoding="utf-8")
    for name in ope_jax.__all__:
        assert getattr(ope_jax, name).__doc__ and f"`{name}" in manual, name


def test_the_pure_layer_and_trainer_need_no_file_library():
    program = (
        "import sys; sys.modules.update(dict.fromkeys(['duckdb', 'pyarrow', 'pandas', 'h5py', 'matplotlib']))\n"
        "import ope_jax as ope; ope.estimate, ope.score, ope.fit_q, ope.evaluate\n"
        "import benchmarks.device"
    )
    assert subprocess.run([sys.executable, "-c", program], cwd=PACKAGE.parent).returncode == 0
