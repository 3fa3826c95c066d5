import gc
import os
from pathlib import Path

import pytest
from hypothesis import settings

# A released script is a fixture, and has no examples to run.
collect_ignore = ["tests/released"]
pytest_plugins = ["browser_helpers"]

IN_PARALLEL = "PYTEST_XDIST_WORKER" in os.environ
if IN_PARALLEL:
    # Each test process has a core, so BLAS threads would only spin on the others'.
    os.environ.update(OPENBLAS_NUM_THREADS="1", OMP_WAIT_POLICY="PASSIVE")

# With torch and Dask loaded, each full collection takes a good part of a second.
gc.set_threshold(100_000)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def kernel_cache(tmp_path_factory):
    """Tests neither read nor fill the user's own cache."""
    own = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRADRACE_CACHE_DIR", str((own.parent if IN_PARALLEL else own) / "kernels"))
        yield


@pytest.fixture(scope="session")
def data_dir():
    default = Path(__file__).parents[1] / "shared" / "data"
    folder = Path(os.environ.get("GRADRACE_TEST_DATA", default))
    if not folder.is_dir():
        pytest.skip("the real data files are absent: set GRADRACE_TEST_DATA to their folder")
    return folder


@pytest.fixture
def write(tmp_path):
    """A function that writes text to a temporary file, and returns its path."""

    def write(text, name="table.csv", encoding="utf-8"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text, encoding)
        return tmp_path / name

    return write
