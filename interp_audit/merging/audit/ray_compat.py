"""All uses of Ray's private API. Each has a test, and Ray is pinned to one minor version."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch


@contextmanager
def restrict_to_loopback() -> Iterator[None]:
    """Bind a cluster that starts in this context to the loopback address."""
    with (
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        # Ray reads the variable once, on import: it configures only the child processes.
        patch.dict(os.environ, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"),
    ):
        yield


@contextmanager
def disable_api_server() -> Iterator[None]:
    """Keep a cluster that starts in this context from starting Ray's API server.

    Even with the dashboard and usage reports off, that server would query the cloud metadata
    addresses. Tasks do not need it.
    """
    with patch("ray._private.node.Node.start_api_server"):
        yield
