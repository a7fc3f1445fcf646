import pytest

pytest.register_assert_rewrite("gpu_libraries")

from gpu_libraries import machine  # noqa: E402, F401
