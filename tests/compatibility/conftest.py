import pytest

from support.release import source


@pytest.fixture(scope="session")
def release(request, tmp_path_factory):
    """Numba compiles anew for each path, so workers and runs share one copy, in pytest's cache if there is one."""
    cache = getattr(request.config, "cache", None)
    try:
        return source.release(cache.mkdir("release") if cache else tmp_path_factory.mktemp("release"))
    except source.NoHistoryError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def today():
    return source.today()
