import pytest

from server.harness import serve
from server.scripted import serve_scripted
from synthetic.configs import tiny_config


@pytest.fixture(scope="session")
def server(model):
    """`sluice serve` with the tiny model, shared by all tests."""
    with serve(model, "--threads", 1) as server:
        yield server


@pytest.fixture(scope="session")
def endless_model(make_model):
    """Its context is so long that a request with ignore_eos outlasts any test."""
    return make_model(tiny_config(max_position_embeddings=1 << 18))


@pytest.fixture(scope="session")
def _scripted(model):
    with serve_scripted(model) as server:
        yield server


@pytest.fixture
def scripted(_scripted):
    _scripted.reset()
    return _scripted
