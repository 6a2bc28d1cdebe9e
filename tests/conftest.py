import pytest
import torch

from dtensor_cp._launch.loading import loading_for_good
from dtensor_cp._tensor import twins

# Ranks are the parallelism here; more threads in each would only contend.
torch.set_num_threads(1)


def pytest_sessionstart():
    """Otherwise the cache would decide which of the twins are tested. `CXX=` picks Python's."""
    twins.use(twins.built())


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with loading_for_good():
        return (yield)


@pytest.fixture(params=["compiled", "Python"])
def either_twin(request):
    library = twins.built()
    if request.param == "compiled" and library is None:
        pytest.skip("needs a compiler, and the headers of Python")
    twins.use(library if request.param == "compiled" else None)
    yield
    twins.use(library)
