import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data():
    """The folder of public logs."""
    if not os.environ.get("OPE_JAX_DATA"):
        pytest.skip("set OPE_JAX_DATA to the folder of public logs (docs/development.md)")
    return Path(os.environ["OPE_JAX_DATA"])
