import pytest

from support.release import source


@pytest.fixture(scope="session")
def release(kept_folder):
    """Numba compiles anew for each path, so workers and runs share one copy."""
    try:
        return source.release(kept_folder("release"))
    except source.NoHistoryError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def today():
    return source.today()
