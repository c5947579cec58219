import jax
import pytest


@pytest.fixture(scope="module")
def quick_compilation():
    """For tests that compile many programs and run each on a few numbers."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
