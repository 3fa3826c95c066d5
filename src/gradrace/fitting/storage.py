"""Where a job's rows may lie. It stands apart so that a race on a formula loads no fitting."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from gradrace.cluster.connection import Cluster
    from gradrace.fitting.data import Data


class Storage(NamedTuple):
    """Where a job's rows may lie."""

    memory: int
    cluster: Cluster | None
    chunk_bytes: int
    # Returns data as the job's checkpoint saw it, which a migration may have to see to.
    as_begun: Callable[[Data], Data]
