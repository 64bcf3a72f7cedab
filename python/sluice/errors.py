"""The exceptions. The C++ core raises these same classes, which it finds by name."""

from collections.abc import Sequence

from sluice.outputs import RequestOutput


class Error(Exception):
    """The base of everything that sluice raises. The message names the cause."""


class CheckpointError(Error):
    """A model's files are missing, damaged or of a kind that is not implemented."""


class PlanError(Error):
    """The options are invalid, or this model cannot run with them on this machine."""


class RequestError(Error):
    """A request is invalid or failed. The engine and other requests are unharmed."""

    outputs: Sequence[RequestOutput] = ()
    """If a request failed while its batch ran, the results of the whole batch."""


class QueueFullError(RequestError):
    """`max_queued_requests` are already waiting. The same request may succeed later."""


class DeviceError(Error):
    """The device or its runtime is missing, failed or ran out of memory."""
