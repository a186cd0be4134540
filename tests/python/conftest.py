import hypothesis
import pytest
import torch

hypothesis.settings.register_profile(
    "octavo",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture],
)
hypothesis.settings.load_profile("octavo")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("hopper") and not (
        torch.cuda.is_available() and torch.ops.octavo.backend(0) == "sm90"
    ):
        pytest.skip("needs an sm90 device")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(
    params=[
        "reference",
        pytest.param("sm80", marks=pytest.mark.gpu),
        pytest.param("sm90", marks=pytest.mark.hopper),
    ]
)
def backend_device(request, monkeypatch):
    """The device for each of the matmul's back ends in turn, with that back end forced."""
    monkeypatch.setenv("OCTAVO_BACKEND", request.param)
    return "cpu" if request.param == "reference" else "cuda"
