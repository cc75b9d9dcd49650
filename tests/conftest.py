import textwrap

import pytest
from hypothesis import settings

import paddle_lr

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded():
    """No result depends on luck, or on the tests that ran before."""
    paddle_lr.set_seed(0)


@pytest.fixture
def write(tmp_path):
    """Write text or bytes to a scratch file, and give its path."""

    def write(content, name="config.yaml"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).lstrip("\n").encode())
        return path

    return write


@pytest.fixture
def clean_registries():
    from paddle_lr.builders import registry

    namespaces = [registry.SCHEDULERS._namespace, registry.OPTIMIZERS._namespace]
    before = [dict(namespace) for namespace in namespaces]
    yield
    for namespace, names in zip(namespaces, before):
        for name in namespace.keys() - names.keys():
            del namespace[name]
        namespace.update(names)
    registry._advertised.cache_clear()
