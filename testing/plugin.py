"""The pytest plugin. A test that takes the ``ranks`` fixture runs once for each backend and world size.

pytest loads this module in every project of the environment, so torch is imported only when needed.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import pytest

if TYPE_CHECKING:
    from .ranks import Pool, Ranks

_WORLD_SIZES = {"gloo": (1, 2, 3), "threads": (5,), "nccl": (1, 2), "horovod": (2, 3), "xla": (2, 3)}
_MARKERS = {"gloo": "gloo", "threads": "threads", "nccl": "gpu", "horovod": "horovod", "xla": "tpu"}


class _Row(NamedTuple):
    backend: str
    size: int


# pytest 7 loads this plugin too, and knows no newer kind of wrapper.
@pytest.hookimpl(hookwrapper=True)
def pytest_load_initial_conftests(parser: pytest.Parser) -> Iterator[None]:
    """Adds the options after the project has added its own, and leaves it the names that it took."""
    yield
    taken = {
        name
        for group in (*parser._groups, parser._anonymous)
        for each in group.options
        for name in each.names()
    }

    def add(name: str, text: str, **settings: Any) -> None:
        names = [each for each in (f"--{name}", f"--instep-{name}") if each not in taken]
        options = parser.getgroup("instep", "instep's matrix of backends and world sizes")
        options.addoption(*names, dest=f"instep_{name.replace('-', '_')}", help=text, **settings)

    repeatable = "May be repeated."
    text = f"Run the matrix on this backend only, and fail if it is missing. {repeatable}"
    add("backend", text, action="append", choices=list(_WORLD_SIZES))
    add("world-size", f"Run on this many ranks only. {repeatable}", action="append", type=int)
    add("ranks-timeout", "Seconds until ranks.run gives up (default: 120).", type=float, default=120)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "ranks(backends=None, min_size=1, max_size=None): narrows the matrix")
    for backend, marker in _MARKERS.items():
        config.addinivalue_line("markers", f"{marker}: runs on the {backend} backend")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if _takes_our_fixture(metafunc):
        option = metafunc.config.getoption
        rows = [
            pytest.param(
                _Row(backend, size), id=f"{backend}{size}", marks=getattr(pytest.mark, _MARKERS[backend])
            )
            for backend in dict.fromkeys(option("instep_backend") or _WORLD_SIZES)
            for size in option("instep_world_size") or _WORLD_SIZES[backend]
        ]
        metafunc.parametrize("ranks", rows, indirect=True)


def _takes_our_fixture(metafunc: pytest.Metafunc) -> bool:
    """A project may have a fixture or a parameter of its own with that name."""
    definitions = metafunc._arg2fixturedefs.get("ranks")
    return definitions is not None and definitions[-1].func.__module__ == __name__


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Rows that a test is not meant for are left out, so that a skip always means something untested."""
    items[:] = [item for item in items if _is_meant(item)]


def _is_meant(item: Any) -> bool:
    row = item.callspec.params.get("ranks") if hasattr(item, "callspec") else None
    return not isinstance(row, _Row) or all(
        _allows(*row, **marker.kwargs) for marker in item.iter_markers("ranks")
    )


def _allows(
    backend: str,
    size: int,
    *,
    backends: list[str] | None = None,
    min_size: int = 1,
    max_size: int | None = None,
) -> bool:
    if unknown := set(backends or ()) - set(_WORLD_SIZES):
        raise pytest.UsageError(f"backends must be a list out of {list(_WORLD_SIZES)}, got {sorted(unknown)}")
    return backend in (backends or _WORLD_SIZES) and min_size <= size <= (max_size or size)


@pytest.fixture(scope="session")
def _instep_pool() -> Iterator["Pool"]:
    from .ranks import Pool

    pool = Pool()
    yield pool
    pool.close()


@pytest.fixture
def ranks(request: pytest.FixtureRequest, _instep_pool: "Pool") -> "Ranks":
    """Runs the test once for each backend and world size. ``ranks.run(fn, *args)`` runs on every rank."""
    from .ranks import Ranks

    backend, size = request.param
    if reason := _instep_pool.missing(backend, size):
        message = f"Cannot run on {backend}: {reason}"
        if request.config.getoption("instep_backend"):
            pytest.fail(message, pytrace=False)
        pytest.skip(message)
    timeout: Any = request.config.getoption("instep_ranks_timeout")
    return Ranks(backend, size, _instep_pool, timeout, request.module)
