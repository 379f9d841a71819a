"""What the commands that run units of work share: where those run, and how a run ends early."""

import contextlib
import importlib.util
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import typer

from opgauge.errors import ClusterLost, SetupError

if TYPE_CHECKING:
    from opgauge.cluster.client import Cluster


@contextlib.contextmanager
def connect(address: str | None, send: Sequence[Path] | None) -> Iterator["Cluster | None"]:
    if address is None:
        if send:
            raise SetupError("--send needs --scheduler")
        yield None
        return
    if not importlib.util.find_spec("distributed"):
        raise SetupError("--scheduler needs Dask; install opgauge with its extra [cluster]")
    from opgauge.cluster.client import Cluster

    with contextlib.closing(Cluster(address, send or ())) as cluster:
        yield cluster


def follow[T](items: Generator[T, None, None], total: int, take: Callable[[T], tuple[str, bool]]) -> ClusterLost | None:
    """Hand each item to `take`, which gives the progress bar its name and whether it failed.

    Ctrl-C and the loss of a cluster end this early, so that what has come in can still be reported.
    """
    from opgauge.report.terminal import progress

    try:
        with contextlib.suppress(KeyboardInterrupt), progress(total) as advance, contextlib.closing(items):
            for item in items:
                advance(*take(item))
    except ClusterLost as lost:
        return lost
    return None


def leave(status: int, unjudged: Sequence[str], lost: ClusterLost | None = None) -> NoReturn:
    if lost:
        raise lost
    if status == 2:
        raise SetupError("\n".join(unjudged))
    raise typer.Exit(status)
