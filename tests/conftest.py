import gc

import jax
import pytest

# Tracing makes millions of objects, and collecting them at the usual rate takes much of its time.
gc.set_threshold(100_000, 20, 100)


@pytest.fixture(autouse=True, scope="module")
def release_programs():
    """Each compiled program holds memory maps, of which a process may have only so many."""
    yield
    jax.clear_caches()
    gc.collect()


@pytest.fixture
def mistake(monkeypatch):
    """`monkeypatch.setattr`, with no compiled program reused from before it or kept after it."""
    jax.clear_caches()
    yield monkeypatch.setattr
    jax.clear_caches()


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture
def compilations():
    """A list that grows by one name for each program that XLA compiles."""
    names = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)
