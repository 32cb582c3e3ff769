import pytest
import torch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def overfit():
    """Minimise `loss()` over the weights of some modules."""

    def run(loss, *modules, steps=120):
        optimizer = torch.optim.Adam(torch.nn.ModuleList(modules).parameters(), 1e-2)
        for _ in range(steps):
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()

    return run
