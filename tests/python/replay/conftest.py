import pytest
import torch


@pytest.fixture(params=["cpu", *["cuda"] * torch.cuda.is_available(), *["mps"] * torch.backends.mps.is_available()])
def device(request):
    return torch.device(request.param)
