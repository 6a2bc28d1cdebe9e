import pytest
import torch

from dtensor_cp.testing._launch.rank import loading_for_good

# Ranks are the parallelism here; more threads in each would only contend.
torch.set_num_threads(1)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with loading_for_good():
        return (yield)
