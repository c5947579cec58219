import os
from pathlib import Path

import pytest
from hypothesis import settings

# Tests spend their time compiling tiny programs. This lowers only LLVM's effort: XLA's own passes stay on.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # or the command would keep them in the home folder

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data():
    """The folder of public logs."""
    if not os.environ.get("OPE_JAX_DATA"):
        pytest.skip("set OPE_JAX_DATA to the folder of public logs (docs/development.md)")
    return Path(os.environ["OPE_JAX_DATA"])
