import jax
import pytest

import jaxordinal as jo


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def strict_dtypes():
    with jax.numpy_dtype_promotion("strict"):
        yield


@pytest.fixture
def wine():
    return jo.datasets.wine()


@pytest.fixture
def compilations():
    """A list that grows with each program that XLA compiles."""
    events = []

    def listen(name, *_, **__):
        if "backend_compile" in name:
            events.append(name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)
