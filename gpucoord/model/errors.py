"""Failures that users are told about. Each message names the cause and the fix."""


class GpuError(Exception):
    """Something could not be done."""

    exit_code = 1


class BadRequest(GpuError):
    """Bad usage, a bad config, or a request that no node could ever meet."""

    exit_code = 2


class Unreachable(GpuError):
    """The coordinator cannot be reached."""

    exit_code = 69


class NoRoom(GpuError):
    """The request did not fit in the time it was willing to wait."""

    exit_code = 75


class NotYours(GpuError):
    """It belongs to somebody else."""

    exit_code = 77


def error_for(exit_code: int, message: str) -> GpuError:
    kinds = {kind.exit_code: kind for kind in (BadRequest, Unreachable, NoRoom, NotYours)}
    return kinds.get(exit_code, GpuError)(message)
