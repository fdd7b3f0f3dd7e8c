"""Finding the nodes where a job can run, and leaving its file on each."""

from __future__ import annotations

import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property

from gpucoord.client.submit.job import Job
from gpucoord.common.errors import BadRequest, GpuError
from gpucoord.common.meanwhile import meanwhile
from gpucoord.common.strings import commas
from gpucoord.node_programs.project.listing import MARKER
from gpucoord.node_programs.user.staging import stage
from gpucoord.ssh.login import LoginNeeded, can_prompt
from gpucoord.ssh.node_access import JobRpc, NodeAccess

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Literal

    from gpucoord.client.travel.outgoing import Outgoing
    from gpucoord.client.travel.sending import Progress, Sender
    from gpucoord.node_programs.common.json_types import DirectoryProof, EarlierJob, Staged, StageRefusal

    Result = Staged | StageRefusal | GpuError  # an error means that the node gave no answer
    # What a node that does not share the job's directory does: refuse, use the same path, or start from a fresh login.
    IfUnshared = Literal["refuse", "path", "login"]

ANSWER_S, ANSWER_FOR_ADVICE_S = 30, 3
ANSWER_WITH_ROOM_S = 1  # for the other nodes, once a node that has room is ready
CODE_HAS_CHANGED = "its code had changed by the time that this node answered"


class Stager:
    def __init__(
        self,
        token: str,
        job: Job,
        nodes: Mapping[str, NodeAccess],
        with_room: Sequence[str] = (),  # the nodes where the job would start now, best first
        dry_run: bool = False,
        account: str | None = None,  # the job's owner, on the coordinator's machine
        is_for_advice: bool = False,  # Advice is worth neither a password nor a long wait.
        progress: Progress = lambda *_: None,
    ) -> None:
        self.token, self.job, self.nodes, self.with_room = token, job, nodes, with_room
        self.dry_run, self.account, self.is_for_advice, self.progress = dry_run, account, is_for_advice, progress
        self.results: dict[str, Result] = {}
        self.skipped_some = False  # whether a node was not waited for, because another one had room
        self._earlier_project: tuple[str, list[str], list[str]] | None = None  # directory, command and --include
        self._listing: Callable[[], Outgoing] | None = None
        # How the nodes were asked, so that a node which is added later gets the job on the same terms.
        self._if_unshared: IfUnshared = "refuse"
        self._sends_from_a_node: bool | None = None  # None if the project does not travel
        self._sender: Sender | None = None

    @property
    def ready(self) -> dict[str, Staged]:
        return {name: it for name, it in self.results.items() if not isinstance(it, GpuError) and "problem" not in it}

    @property
    def refused(self) -> dict[str, StageRefusal]:
        return {name: it for name, it in self.results.items() if not isinstance(it, GpuError) and "problem" in it}

    @property
    def unreached(self) -> dict[str, GpuError]:
        return {name: it for name, it in self.results.items() if isinstance(it, GpuError)}

    @property
    def unshared(self) -> list[str]:
        """The nodes that refused only because they do not share the job's directory."""
        return sorted(name for name, refusal in self.refused.items() if refusal.get("unshared"))

    @property
    def without_engine(self) -> list[str]:
        return sorted(name for name, refusal in self.refused.items() if refusal.get("lacks_engine"))

    @property
    def missed(self) -> list[str]:
        """The nodes that did not answer, or that only lack the project because another node had room."""
        return [*self.unreached, *self._lacking_project()]

    @property
    def _node_flag(self) -> str:
        return "--nodelist" if self.job.batch else "--on"

    @property
    def usable_if_named(self) -> list[str]:
        """The unshared nodes that could run the job with --anywhere, or if --on named them."""
        return [name for name in self.unshared if self.refused[name].get("would_run")]

    @cached_property
    def outgoing(self) -> Outgoing:
        """The project as it would travel. This raises BadRequest if it is too large."""
        return (self._listing or self._list_project)()

    def _list_project(self) -> Outgoing:
        from gpucoord.client.travel.outgoing import Outgoing  # Most jobs stay where they are.

        if self._earlier_project:
            return Outgoing(*self._earlier_project)
        assert self.job.directory and self.job.command
        return Outgoing(self.job.directory, self.job.command, self.job.include)

    def stage(self, on_a_node: bool, node_was_named: bool) -> None:
        job = self.job
        node_was_named |= job.anywhere
        if job.may_travel and not on_a_node:  # It will probably travel, so it is listed while the nodes are asked.
            self._listing = meanwhile(self._list_project)
        if job.again:
            self._ask_all("refuse")
            self._send_project_again(job.again)
        elif job.directory is None and on_a_node and not node_was_named:
            if job.chdir:
                fix = f"check --chdir, or add {self._node_flag} NODE if it is there"
                raise BadRequest(f"there is no directory {job.chdir}: {fix}")
            raise BadRequest("the current directory no longer exists: cd to one that does, or use --chdir")
        elif job.command is None:
            self._ask_all("login")
        elif node_was_named and job.may_travel:
            self._ask_all("refuse")
            self._send_project(on_a_node)
        elif node_was_named:
            self._ask_all("path" if on_a_node and job.directory else "login")
        else:
            self._ask_all("refuse", may_share_nothing=not on_a_node)
            if (
                not on_a_node
                and not self.ready
                and 0 < len(self.unshared) == len(self.refused) - len(self.without_engine)
            ):
                self._send_project(on_a_node) if job.may_travel else self._ask_all("login")

    def add(self, nodes: Mapping[str, NodeAccess], seconds: float) -> None:
        """Ask nodes that were missed, once the job has been submitted. They must get the code that the others have."""
        submitted = {staged.get("code") for staged in self.ready.values()}
        self.nodes, self.with_room = {**self.nodes, **nodes}, ()
        self._ask(nodes, self._if_unshared, seconds)
        if self.job.again and not self._earlier_project:
            self._find_earlier_project(self.job.again)
        for name in nodes.keys() & self._lacking_project():
            self._send_to(name, bool(self._sends_from_a_node))
        for name in [name for name, staged in self.ready.items() if staged.get("code") not in submitted]:
            self.discard([name])
            self.results[name] = {"problem": CODE_HAS_CHANGED, "summary": CODE_HAS_CHANGED}

    def refusal(self) -> GpuError:
        """Return the error that says why too few nodes are ready."""
        if others := self.refused.keys() - self.unshared - set(self.without_engine):
            name = min(others, key=lambda name: (not self.nodes[name].is_direct, name))
            refusal, where = self.refused[name], "" if self.nodes[name].is_direct else f"on {name}, "
            return (GpuError if refusal.get("is_unwritable") else BadRequest)(where + refusal["problem"])
        errors = [self.unreached[name] for name in sorted(self.unreached)]
        if login_needed := next((error for error in errors if isinstance(error, LoginNeeded)), None):
            return login_needed
        unshared = f"{commas(self.unshared)} {'does' if len(self.unshared) == 1 else 'do'} not share this directory"
        no_engine = [f"{name}: {self.refused[name]['problem']}" for name in self.without_engine]
        if errors:
            return GpuError("; ".join([*map(str, errors), *([unshared] if self.unshared else []), *no_engine]))
        if not self.unshared:
            return BadRequest(
                f"{'too few nodes' if self.ready else 'no node'} can run the image. {'; '.join(no_engine)}"
            )
        flag = f"{self._node_flag} " + ",".join(sorted([*self.ready, *(self.usable_if_named or self.unshared)]))
        if self.job.may_travel:
            fix = "To send the project there, add --anywhere"
        elif self.usable_if_named:
            fix = f"To use the directory that has the same path on {commas(self.usable_if_named)}, add {flag}"
        else:
            fix = f"Copy the directory to the same path there, and add {flag}"
        return BadRequest(
            f"{unshared}, and {'too few other nodes fit' if self.ready else 'no other node fits'} the request. {fix}"
        )

    def discard(self, names: Collection[str] | None = None) -> None:
        for name in () if self.dry_run else self.ready if names is None else names:
            with contextlib.suppress(GpuError):
                self.nodes[name].ask("discard", token=self.token)

    def _ask_all(self, if_unshared: IfUnshared, may_share_nothing: bool = False) -> None:
        """Ask every node. Prompt for passwords only while no node that has room is ready."""
        self._if_unshared, seconds = if_unshared, ANSWER_FOR_ADVICE_S if self.is_for_advice else ANSWER_S
        self._ask(self.nodes.keys() - self.unreached, if_unshared, seconds)
        for name in dict.fromkeys([*self.with_room, *self.nodes]):
            if not isinstance(self.results.get(name), LoginNeeded):
                continue
            if self.is_for_advice or not can_prompt() or (may_share_nothing and self.unshared and not self.ready):
                return
            if self.has_room():
                self.skipped_some = True
                return
            try:
                self.nodes[name].log_in()
            except GpuError as error:
                self.results[name] = error
            else:
                self._ask({name}, if_unshared, seconds)

    def _send_project_again(self, earlier: EarlierJob) -> None:
        """Send a retry's project as it is now, if this machine has it and a node has asked for it."""
        from gpucoord.client.travel import sent_record

        if sent_as := next((each["sent_as"] for each in self.ready.values() if "sent_as" in each), None):
            sent_record.pass_on(sent_as, self.token)
        self._find_earlier_project(earlier)
        if self._earlier_project:
            self._send_project(on_a_node=False)

    def _find_earlier_project(self, earlier: EarlierJob) -> None:
        from gpucoord.client.travel import sent_record

        if needed := next((each["needs_project"] for each in self.refused.values() if "needs_project" in each), None):
            self._earlier_project = sent_record.find_project(needed, earlier.get("carried"))

    def _lacking_project(self) -> list[str]:
        if self._earlier_project:
            return [name for name, refusal in self.refused.items() if "needs_project" in refusal]
        return [] if self._sends_from_a_node is None else self.unshared

    def _send_project(self, on_a_node: bool) -> None:
        """Send it to the nodes that do not share it, best first. If one has room, the others need no copy.

        The node of the project's last job is the best, because it has the environment and the checkpoints.
        """
        self._sends_from_a_node = on_a_node
        wanted = self._lacking_project()
        last = self.outgoing.results.last_node if wanted and not self.has_room() else None
        for name in dict.fromkeys([*sorted(self.with_room, key=lambda name: name != last), *self.nodes]):
            needs_login = isinstance(self.results.get(name), LoginNeeded) and can_prompt() and not self.is_for_advice
            if name not in wanted and not needs_login:
                continue
            if self.has_room():
                self.skipped_some = True
                return
            self._send_to(name, on_a_node)

    def _send_to(self, name: str, on_a_node: bool) -> None:
        from gpucoord.client.travel.sending import Sender

        self._sender = self._sender or Sender(self.outgoing, self.token, self.progress)
        try:
            if not self.dry_run:
                node, job = self.nodes[name].log_in(), self.job.for_nodes(self.account)
                self.results[name] = self._sender.send(node, job, on_a_node)
            elif not on_a_node or name in self.usable_if_named:
                self.results[name] = {"directory": "~/gpu-projects", "shared": False, "was_sent": True}
        except BadRequest:
            raise
        except GpuError as error:
            self.results[name] = error

    def has_room(self) -> bool:
        return not self.ready.keys().isdisjoint(self.with_room)

    def _ask(self, names: Collection[str], if_unshared: IfUnshared, seconds: float) -> None:
        """Ask these nodes at once, and record a result for each."""
        answers: queue.Queue[tuple[str, Result]] = queue.Queue()
        rpcs: list[JobRpc] = []
        pending, job, is_over = set(names), self.job.for_nodes(self.account), threading.Event()
        is_quick = if_unshared != "login" and not self.job.again  # It starts no login shell, and reads no old file.

        def ask(node: NodeAccess, proof: DirectoryProof | None) -> None:
            args = {"token": self.token, "job": job, "proof": proof, "otherwise": if_unshared, "dry_run": self.dry_run}
            try:
                if node.can_call_in_process and is_quick:
                    answers.put((node.name, node.call_here(stage, **args)))
                    return
                with contextlib.closing(node.start("stage", **args)) as rpc:
                    rpcs.append(rpc)
                    if not is_over.is_set():  # A slow login must not leave a file that nobody knows of.
                        answers.put((node.name, rpc.answer()))
            except GpuError as error:
                answers.put((node.name, error))

        needs_proof = not all(self.nodes[name].is_direct for name in names)
        with _proof_of(self.job.directory_to_prove if needs_proof else None, self.token) as proof:
            for node in (self.nodes[name] for name in names):
                threading.Thread(target=ask, args=(node, None if node.is_direct else proof), daemon=True).start()
            deadline = time.monotonic() + seconds
            try:
                while pending:
                    name, result = answers.get(timeout=max(0, deadline - time.monotonic()))
                    self.results[name] = result
                    pending.remove(name)
                    if name in self.with_room and name in self.ready:
                        deadline = min(deadline, time.monotonic() + ANSWER_WITH_ROOM_S)
            except queue.Empty:
                self.skipped_some |= self.has_room()
                self.results |= {name: GpuError(f"{name} was too slow to answer") for name in pending}
            finally:
                is_over.set()
                for rpc in rpcs:
                    rpc.abandon()


@contextlib.contextmanager
def _proof_of(directory: str | None, token: str) -> Iterator[DirectoryProof]:
    """Make a file in the directory for a moment. A node sees that file only if it shares the directory."""
    marker = MARKER + token
    if directory is None:
        yield {"marker": marker}
        return
    path = os.path.join(directory, marker)
    try:
        os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
    except OSError:  # The directory is read-only, so its inode and change time must do.
        found = os.stat(directory)
        yield {"stat": [found.st_ino, found.st_ctime_ns]}
        return
    try:
        yield {"marker": marker}
    finally:
        with contextlib.suppress(OSError):
            os.unlink(path)
