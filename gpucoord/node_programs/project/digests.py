"""Names the content of a project's files, and remembers the names, so that an unchanged file is not read again.

A digest is `f` for a plain file or `x` for an executable one, and then a hash. For a link it is `l` and the target.
"""

import contextlib
import errno
import json
import os
import stat
import time
from collections.abc import Iterable, Iterator
from functools import cached_property

from gpucoord.node_programs.common import files

CHUNK = 2**20
# A file that was changed this recently can change again and keep its times. Some file systems count whole seconds.
TICK_NS, SECONDS_TICK_NS = 20_000_000, 2_000_000_000
NO_SUCH_PATH = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)  # A link that leads to itself may have a folder's name.


class Changed(Exception):
    """A file's content is no longer the one that its digest was made from. The argument is the file's path."""


def hash_of(chunks: Iterable[bytes]) -> str:
    import hashlib  # imported here, so that a supervisor starts without it

    hashed = hashlib.sha256()
    for chunk in chunks:
        hashed.update(chunk)
    return hashed.hexdigest()[:24]


def verified(path: str, digest: str, chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield the chunks, and raise Changed after the last one if they do not have this digest."""
    import hashlib

    hashed = hashlib.sha256()
    for chunk in chunks:
        hashed.update(chunk)
        yield chunk
    if not hashed.hexdigest().startswith(digest[1:]):
        raise Changed(path)


def chunks_of(fd: int, size: int) -> Iterator[bytes]:
    """Yield at most `size` bytes, so that a log that grows meanwhile still matches its digest."""
    while size > 0 and (chunk := os.read(fd, min(size, CHUNK))):
        size -= len(chunk)
        yield chunk


def kind_of(found: os.stat_result) -> str:
    return "x" if found.st_mode & stat.S_IXUSR else "f"


class Digests:
    """The digests of the files under `root`. They are kept in the file `cache`, if there is one.

    A file `may_be_remote` if another machine can change it. A file that is larger than `largest` has no digest.
    """

    def __init__(self, root: str, cache: str = "", may_be_remote: bool = False, largest: float = float("inf")) -> None:
        self._largest = largest
        self._root, self._cache = os.path.join(root, ""), cache
        self._may_be_remote = may_be_remote and not os.major(os.stat(root).st_dev)  # NFS has no block device.
        self._has_news = False
        self.sizes: dict[str, int] = {}

    @cached_property
    def _known(self) -> dict[str, list[str]]:
        """The stamp and the digest of each file."""
        with contextlib.suppress(OSError, ValueError):
            return files.read_json(self._cache) or {}
        return {}

    def of(self, path: str, found: os.stat_result | None = None) -> str | None:
        """Return the file's digest, or None if there is no file or link with this path. `found` saves an lstat."""
        try:
            found = found or (None if self._may_be_remote else os.lstat(self._root + path))
            return (found and self._recall(path, found)) or self._read(path)
        except OSError as error:
            if error.errno not in NO_SUCH_PATH:
                raise
            return None

    def save(self, wanted: Iterable[str] | None = None) -> None:
        """Keep what was learned. With `wanted`, forget all other files."""
        if self._has_news:
            known = self._known if wanted is None else {path: self._known[path] for path in self._known.keys() & wanted}
            with contextlib.suppress(OSError):
                files.make_private_dir(os.path.dirname(self._cache))
                files.write(self._cache, json.dumps(known))
            self._has_news = False

    def _recall(self, path: str, found: os.stat_result) -> str | None:
        self.sizes[path] = found.st_size
        known = self._known.get(path)
        return known[1] if known and known[0] == _stamp(found) else None

    def _read(self, path: str) -> str | None:
        """Opening a file makes an NFS client ask its server again, and so an edit on another machine is seen."""
        try:
            fd = os.open(self._root + path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        except OSError as error:
            if error.errno == errno.ELOOP:
                self.sizes[path] = 0
                return "l" + os.readlink(self._root + path)
            if error.errno in (errno.ENXIO, errno.EOPNOTSUPP):  # it is a socket
                return None
            raise
        try:
            found = os.fstat(fd)
            if not stat.S_ISREG(found.st_mode) or found.st_size > self._largest:
                return None
            if digest := self._recall(path, found):
                return digest
            tick = TICK_NS if found.st_ctime_ns % 10**9 else SECONDS_TICK_NS
            is_settled = found.st_ctime_ns + tick < time.time_ns()
            digest = kind_of(found) + hash_of(chunks_of(fd, found.st_size))
        finally:
            os.close(fd)
        if is_settled:
            self._known[path], self._has_news = [_stamp(found), digest], True
        return digest


def _stamp(found: os.stat_result) -> str:
    return f"{found.st_size} {found.st_mtime_ns} {found.st_ctime_ns} {found.st_ino}"
