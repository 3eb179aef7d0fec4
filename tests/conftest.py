import os

import hypothesis
import jax
import pytest

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

# The programs here are tiny, so compiling them well would take far longer than running them.
jax.config.update("jax_disable_most_optimizations", True)
# A GPU would otherwise round float32 products to 10 bits.
jax.config.update("jax_default_matmul_precision", "highest")
if jax.__version__.startswith("0.10."):
    os.environ["XLA_FLAGS"] = (
        os.environ.get("XLA_FLAGS", "") + " --xla_cpu_use_fusion_emitters=false"
    )


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_programs():
    """Each program holds memory maps, of which a process may have only so many."""
    yield
    jax.clear_caches()


@pytest.fixture
def _optimised():
    """For real models, which take longer to run than to compile."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)
