"""Brings back what a job made in its project's place on a node."""

import contextlib
import errno
import json
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gpucoord.client.travel.destination import Destination, Fetched
from gpucoord.client.travel.sending import Progress
from gpucoord.client.travel.sent_record import SentRecord
from gpucoord.common.errors import GpuError
from gpucoord.node_programs.common import files, wire
from gpucoord.ssh.login import NodeLost
from gpucoord.ssh.node_access import JobRpc, NodeAccess

if TYPE_CHECKING:
    from gpucoord.node_programs.common.json_types import ResultFile, Results, WantedResult

PAUSES_S = (1, 2, 4, 8)  # after a link has broken, and nothing has arrived since the last time
TRIES_WHILE_WRITTEN = 3
# These errors are about one file's name or folder. A Mac's disk takes only names in UTF-8, and FAT has no `:` in them.
OF_ONE_FILE = (
    *(errno.ENOTDIR, errno.EEXIST, errno.EACCES, errno.EPERM, errno.ENOENT),
    *(errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.EILSEQ, errno.EINVAL),
)


@dataclass
class Fetch:
    """A fetch of one lease's results. It goes on where a broken link, or an earlier fetch, has stopped."""

    token: str
    label: str
    record: SentRecord
    folder: str
    progress: Progress
    wanted: Sequence[str] = ()  # paths in the project; without any, the files that the job made or changed
    most_bytes: float = float("inf")
    search_s: float | None = None

    def __post_init__(self) -> None:
        self.fetched = Fetched()
        self._destination = Destination(self.folder, self.record, self.label, self.fetched)
        self._received = 0
        self._listed: set[str] = set()
        self._done: set[str] = set()

    def from_node(self, node: NodeAccess) -> bool:
        """Return False if the job has not run in a project's place on this node."""
        pauses, rewrites = iter(PAUSES_S), 0
        with contextlib.closing(self._destination):
            while True:
                before = self._received
                try:
                    has_run = self._once(node)
                except NodeLost:
                    pauses = iter(PAUSES_S) if self._received > before else pauses
                    if not (self._received and (pause := next(pauses, None))):
                        raise
                    time.sleep(pause)
                    continue
                rewrites += 1
                if wire.STILL_WRITTEN not in self.fetched.refused.values() or rewrites == TRIES_WHILE_WRITTEN:
                    return has_run

    def has_found(self, wanted: str) -> bool:
        return any(wanted in (".", path) or path.startswith(f"{wanted}/") for path in self._listed)

    def _once(self, node: NodeAccess) -> bool:
        args = {"token": self.token, "label": self.label, "wanted": list(self.wanted), "seconds": self.search_s}
        with contextlib.closing(node.start("send_results", "travel_rpc", **args)) as rpc:
            answer = rpc.answer()
            if "has_not_run" in answer:
                return False
            if not _is_sound(answer):
                raise GpuError(f"{node.name} sent a list of results that cannot be read, so the fetch was stopped")
            results: Results = answer
            self.fetched.later = sorted({*self.fetched.later, *results["later"]})
            self.fetched.is_whole &= results["is_whole"]
            if requests := list(self._choose(node.name, results["files"])):
                rpc.send(wire.frame(wire.CONTENT, json.dumps(requests).encode()) + wire.frame(wire.END_OF_CONTENT))
                self._receive(node.name, rpc, requests)
        return True

    def _choose(self, node: str, results: "list[ResultFile]") -> "Iterator[WantedResult]":
        """Small files come first, so that a limit leaves out checkpoints and not logs. Links come after all files."""
        room = self.most_bytes - self.fetched.size
        for result in sorted(results, key=lambda each: (each["kind"][0] == "l", each["size"])):
            path = result["path"]
            self._listed.add(path)
            if f"{node} {path}" in self._done:
                continue
            self.fetched.refused.pop(path, None)
            if problem := self._destination.problem(result):
                self.fetched.refused[path] = problem
            elif self._destination.has(result):
                self.fetched.unchanged += 1
                self._done.add(f"{node} {path}")
            elif result["size"] > room:
                self.fetched.too_large[path] = result["size"]
            else:
                room -= result["size"]
                partial = self._destination.partial_of(result)
                yield {**result, "offset": os.path.getsize(partial) if os.path.isfile(partial) else 0}

    def _receive(self, node: str, rpc: JobRpc, requests: "list[WantedResult]") -> None:
        done, total = sum(each["offset"] for each in requests), sum(each["size"] for each in requests)
        frames = rpc.frames()
        for request in requests:
            partial, left = self._destination.partial_of(request), request["size"] - request["offset"]
            with open(partial, "ab") as file:
                while (frame := next(frames))[0] == wire.CONTENT:
                    if (left := left - len(frame[1])) < 0:
                        raise GpuError(f"{node} sent more than the size of a file, so the fetch was stopped")
                    self._received += file.write(frame[1])
                    done += len(frame[1])
                    self.progress(f"fetching from {node}", done, total)
            if trouble := frame[1].decode(errors="replace") or (wire.STILL_WRITTEN if left else ""):
                self.fetched.refused[request["path"]] = trouble
                os.unlink(partial)
                continue
            try:
                self._destination.put(request, node)
            except OSError as error:
                if error.errno not in OF_ONE_FILE:
                    raise
                files.remove(partial)  # It may be a link by now, which the next fetch must not write through.
                self.fetched.refused[request["path"]] = f"it cannot be written here ({error.strerror})"
            self._done.add(f"{node} {request['path']}")


def _is_sound(answer: "Results") -> bool:
    """Whether a node's answer has the shape of `Results`. `Destination` checks where its paths lead."""
    try:
        listed, later = answer["files"], answer["later"]
        for name in (*later, *(each[key] for each in listed for key in ("path", "source", "kind"))):
            os.fsencode(name)
        numbers = [number for each in listed for number in (each["size"], abs(each["mtime_ns"]))]
        return (
            (type(listed), type(later), type(answer["is_whole"])) == (list, list, bool)
            and all(type(number) is int and 0 <= number < 2**63 for number in numbers)
            and all(each["kind"][:1] in ("f", "x", "l") and "sent_digest" in each for each in listed)
        )
    except (KeyError, TypeError, UnicodeError):
        return False
