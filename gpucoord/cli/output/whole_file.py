"""Writing a file that the user has named, so that a failure leaves the earlier file as it was."""

import os
import stat

from gpucoord.common.errors import GpuError
from gpucoord.node_programs.common import files


def write_file(path: str, content: bytes) -> None:
    """An earlier file keeps its permissions, and a link keeps pointing to it."""
    try:
        if path.endswith("/") or (os.path.exists(path) and not os.path.isfile(path)):
            with open(path, "wb") as stream:  # A pipe or a device must not be replaced, and a folder raises.
                stream.write(content)
        else:
            files.write(os.path.realpath(path), content, mode=_mode_for(path), durable=True)
    except OSError as error:
        raise GpuError(f"cannot write {path}: {error.strerror}. Nothing was changed: name another file") from None


def _mode_for(path: str) -> int:
    try:
        os.close(os.open(path, os.O_WRONLY))  # Renaming alone would replace a file that is read-only.
        return stat.S_IMODE(os.stat(path).st_mode)
    except FileNotFoundError:
        umask = os.umask(0o077)
        os.umask(umask)
        return 0o666 & ~umask
