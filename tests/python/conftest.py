import shutil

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


def pytest_addoption(parser):
    parser.addoption(
        "--few-plans",
        action="store_true",
        help="run only each kernel's extreme plans in test_kernels.py, as a sanitiser is slow",
    )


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


ISAS = ["portable", "avx2", "avx512", "avx512_bf16", "amx"]
GPU_BACKENDS = [
    pytest.param("sm80", marks=pytest.mark.gpu),
    pytest.param("sm90", marks=pytest.mark.hopper),
]


def _force(name, monkeypatch):
    if name in ISAS:
        if name not in torch.ops.octavo.cpu_isas().split():
            pytest.skip(f"needs a processor with {name}")
        monkeypatch.setenv("OCTAVO_CPU_ISA", name)
    monkeypatch.setenv("OCTAVO_BACKEND", "cpu" if name in ISAS else name)
    return name


@pytest.fixture(params=ISAS)
def cpu_isa(request, monkeypatch):
    return _force(request.param, monkeypatch)


@pytest.fixture(params=GPU_BACKENDS)
def gpu_backend(request, monkeypatch):
    row = request.node.callspec.params.get("row")
    if row is not None and row.is_tuned_on_sm90_alone and request.param != "sm90":
        pytest.skip("only sm90 has a tuned kernel for these types")
    return _force(request.param, monkeypatch)


@pytest.fixture(params=["reference", *ISAS, *GPU_BACKENDS])
def backend_device(request, monkeypatch):
    """The device for each back end and instruction set in turn, with that one forced."""
    return "cuda" if _force(request.param, monkeypatch).startswith("sm") else "cpu"


@pytest.fixture(scope="session")
def _llamas(tmp_path_factory):
    from tiny_models import quantized  # It needs transformers, which most tests do not.

    return {
        form: quantized("llama", tmp_path_factory.mktemp(form), "--format", form)[1]
        for form in ("fp8", "w4a8")
    }


@pytest.fixture
def fp8(_llamas, tmp_path):
    """A tiny Llama's checkpoint, which the test may alter."""
    return shutil.copytree(_llamas["fp8"], tmp_path / "fp8")


@pytest.fixture
def w4a8(_llamas, tmp_path):
    return shutil.copytree(_llamas["w4a8"], tmp_path / "w4a8")
