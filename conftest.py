"""Settings for the tests and for the docstring examples."""

import hypothesis
import jax
import jax.numpy as jnp
import pytest

import jxent

jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_default_matmul_precision", "highest")  # A GPU's default is TensorFloat-32.

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=12, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, jxent=jxent)
