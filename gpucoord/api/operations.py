"""Every operation that a command can ask of a back end: its arguments, and the type of its answer.

On the coordinator's socket, an operation is one line of JSON: {"op": its wire name, "gpu_user": ..., its arguments}.
From protocol 8 on, the line also has "gpu_version".
The answer is one line too: {"result": ...}, or {"error": a sentence, "code": an exit code}.
"""

from __future__ import annotations

from types import SimpleNamespace

from gpucoord.api.versions import OLDEST_PROTOCOL, PROTOCOL

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Awaitable, Callable
    from typing import Any, ClassVar, Generic, Self, TypeVar, dataclass_transform

    from gpucoord.api import cluster, leases, nodes, reports, team  # noqa: F401 (the quoted answer types use these)
    from gpucoord.model.request import Request, Staging

    Answer = TypeVar("Answer")
    Context = TypeVar("Context")

    @dataclass_transform(kw_only_default=True)
    class _Arguments(Generic[Answer]): ...
else:
    Answer = None

    # This stands in for a generic dataclass, because importing those two modules would slow `gpu status` by a fifth.
    class _Arguments(SimpleNamespace):
        __class_getitem__ = classmethod(lambda cls, answer: cls)


class Operation(_Arguments[Answer]):
    wire_name: ClassVar[str]
    protocol: ClassVar[int]  # the oldest protocol that has the operation in this form

    def __init_subclass__(cls, name: str, protocol: int = OLDEST_PROTOCOL) -> None:
        cls.wire_name, cls.protocol = name, protocol

    @classmethod
    def answered_by(
        cls, handler: Callable[[Context, Self], Answer | Awaitable[Answer]]
    ) -> tuple[type[Operation[Any]], Callable[[Context, Any], Any]]:
        """Return an entry for a back end's table of handlers. mypy checks the handler's argument and answer here."""
        return cls, handler


# Looking at the cluster


class GetStatus(Operation["cluster.Status"], name="status"):
    """Get what `gpu status --json` prints."""


class GetRoutes(Operation["dict[str, nodes.Route]"], name="routes"):
    """Get what a client needs to reach each node with its own ssh."""


class WatchCluster(Operation["cluster.Changes"], name="watch"):
    """Wait until something has changed, or a few seconds have passed, and get only the parts that are new."""


class GetSoonest(Operation["list[cluster.Soonest]"], name="soonest"):
    """Get when the caller's request for 1, 2, 4... GPUs would start."""


class GetRules(Operation["cluster.Rules"], name="rules"):
    """Get the policy, quotas and hardware, for `gpu simulate` and `gpu slurm-config`."""


# Asking for GPUs


class PreviewRequest(Operation["leases.Preview"], name="preview", protocol=PROTOCOL):
    """Get what would become of a request, and hold nothing. A request that can never be met is refused."""

    request: Request
    staging: Staging
    with_advice: bool = False
    token: str | None = None  # the client is about to leave a job file of this name on the nodes


class Submit(Operation["leases.Tracking | None"], name="submit", protocol=PROTOCOL):
    """Put a request in the queue. Repeating this with the same token gives the same lease."""

    token: str
    request: Request
    staging: Staging
    only_with_room: bool = False  # submit nothing, and answer None, if the request would have to wait


class AddNodes(Operation["leases.Tracking"], name="add_nodes", protocol=PROTOCOL):
    """Say what became of the caller's job on nodes that it had missed when it was submitted."""

    lease: str
    ready: dict[str, str | None]  # the nodes that now have its file, each with its value in `Staging.own_disks`
    ruled_out: dict[str, str]


class PrepareRetry(Operation["leases.Retry"], name="again", protocol=PROTOCOL):
    """Get the request that runs a job again. The next Submit on this connection counts as that retry."""

    lease: str
    on: tuple[str, ...] | None = None  # replaces the job's --on


class FindAdoptable(Operation["dict[str, list[int]]"], name="adoptable"):
    """Get the indexes, by node, of the GPUs that have no lease and only the caller's work."""

    nodes: tuple[str, ...]


# Following and changing a lease


class Track(Operation["leases.Tracking"], name="track"):
    """Get a lease, with what a client needs to find its files."""

    lease: str
    unless: leases.Progress | None = None  # wait until the lease's progress differs from this
    attend: bool = False  # this client waits for it in the foreground
    to_manage: bool = False  # refuse unless the caller owns it, or is an admin


class GetAdvice(Operation["leases.Advice"], name="advise"):
    """Get the requests that a waiting lease is behind, and the changes that would let it start now."""

    lease: str


class GetMyLeases(Operation["leases.MyLeases"], name="mine"):
    """Get the caller's live leases, and their last one that has ended."""


class GetSweepMembers(Operation["dict[str, list[int]]"], name="members"):
    """Get the numbers of a sweep's members, by state."""

    lease: str


class GetUsage(Operation["leases.UsageOverTime | None"], name="usage", protocol=PROTOCOL):
    """Get what a lease has used over time, or None if nothing has been measured."""

    lease: str


class Release(Operation["leases.Tracking"], name="release"):
    lease: str
    force: bool = False  # do not wait for the node to confirm
    note: str | None = None  # for the lease's owner; protocol 7 refuses this key


class GiveBack(Operation["leases.Tracking"], name="give_back", protocol=PROTOCOL):
    """Give back some empty GPUs of a reservation."""

    lease: str
    indexes: tuple[int, ...]
    tells_holder: bool = False  # the client takes the GPUs from the shell that has the lease by --export
    note: str | None = None


class Extend(Operation["leases.Extension"], name="extend"):
    lease: str
    seconds: float


class SendSignal(Operation[None], name="signal", protocol=PROTOCOL):
    """Send a signal to the caller's own batch job, or to each running member of their array."""

    lease: str
    signal: int
    to_steps: bool = True  # the tasks that `srun` has started
    to_script: bool = False  # the batch script's shell; with `to_steps`, also the commands that it has started


class Requeue(Operation["leases.Tracking"], name="requeue", protocol=PROTOCOL):
    """Stop a batch job, or each running member of an array, and put it back in the queue with the same id."""

    lease: str


class TakeNotices(Operation["list[cluster.Notice]"], name="notices"):
    """Get what the caller has not been told yet, oldest first. Each notice is given only once."""

    on_terminal: bool
    about: list[str] | None = None  # only these leases


class CheckDestinations(Operation["list[cluster.HookView]"], name="destinations", protocol=PROTOCOL):
    """Get the state of the caller's own destinations."""

    trial: bool = False  # send a message to each


class SetOwnUrl(Operation[None], name="set_url", protocol=PROTOCOL):
    """Send a trial message to this Apprise URL. If it is accepted, the caller's messages go there from now on."""

    url: str


class RemoveOwnUrl(Operation[bool], name="remove_url", protocol=PROTOCOL):
    """Forget the caller's Apprise URL. Get whether there was one."""


# Looking back


class SearchHistory(Operation["list[leases.LeaseView]"], name="history", protocol=PROTOCOL):
    """Get one page of the leases that have ended, newest first."""

    limit: int
    since: float | None = None
    until: float | None = None
    user: str | None = None
    state: str | None = None
    name: str | None = None  # any part of the name
    node: str | None = None
    sweep: str | None = None  # only the members of this sweep
    with_members: bool = False
    before: str | None = None  # the id of the last lease on the previous page


class MakeReport(Operation["reports.Report"], name="report", protocol=PROTOCOL):
    since: float
    until: float
    by: str
    edges: list[float]  # where the chart's bars begin, because only the client knows its time zone


# For admins


class Drain(Operation[None], name="drain"):
    node: str
    index: int | None  # None for the whole node
    note: str | None


class PlanMaintenance(Operation["leases.MaintenancePlan"], name="maintenance", protocol=PROTOCOL):
    """Drain a node or a GPU for a time. This replaces any plan for the same target that overlaps with it."""

    node: str
    index: int | None
    at: float | None  # None is now
    until: float | None  # None lasts until it is resumed
    note: str | None


class Resume(Operation["nodes.Resumed | None"], name="resume"):
    """End what is in force. If nothing is, cancel the next maintenance. A coordinator of protocol 7 answers None."""

    node: str
    index: int | None
    at: float | None = None  # cancel only the maintenance that is planned for this time


class SetBoost(Operation[None], name="boost"):
    user: str
    until: float | None  # None ends the boost
    note: str | None


class CheckHooks(Operation["list[cluster.HookView]"], name="hooks"):
    trial: bool = False  # send a message through each hook


class BackUp(Operation[None], name="backup"):
    path: str
    overwrite: bool
    ledger_only: bool = False  # without the config and the keys


class GetStandby(Operation["cluster.Standby"], name="standby", protocol=PROTOCOL):
    """Get the state of the ledger's copies, and what a restored ledger may lack."""

    patience_s: float = 0  # how long to wait for a coordinator that has just started to ask its nodes


class ShutDown(Operation[str], name="shutdown"):
    """Stop the coordinator, and get the identity of its process. This works between any two versions."""


# The Slack app


class OfferSlackCode(Operation[str], name="slack_code", protocol=PROTOCOL):
    """Get a one-time code for the caller to type in Slack. It replaces their last one."""


class AwaitSlackClaim(Operation["cluster.SlackAccount"], name="slack_claim", protocol=PROTOCOL):
    """Wait until somebody has typed the code. If the client hangs up first, the code ends."""

    code: str


class FinishSlackLink(Operation[None], name="slack_link", protocol=PROTOCOL):
    """Link the Slack account that has typed the code, or refuse it. The code ends either way."""

    code: str
    is_accepted: bool


class UnlinkSlack(Operation["cluster.SlackAccount | None"], name="slack_unlink", protocol=PROTOCOL):
    """End the caller's link, and get the Slack account that had it."""


class CheckSlack(Operation["list[tuple[cluster.Level, str, str, str | None]]"], name="slack", protocol=PROTOCOL):
    """Check the tokens, the scopes and the channel. Each answer has the fields of a `Finding`."""


# Joining and leaving


class Invite(Operation["team.Offer"], name="invite"):
    """Get all that `gpu join` needs. This changes nothing yet."""


class Vouch(Operation[None], name="vouch"):
    """Show an invitation at a node's socket, where the kernel says which login sent it."""

    node: str
    invitation: str
    may_replace: bool = False  # the member's login on that node may change


class TryGates(Operation["dict[str, team.GateTrial]"], name="prove"):
    """Have the coordinator try the caller's gate on each node, and remember where it works."""

    nodes: tuple[str, ...] | None = None  # only on these; protocol 7 refuses this key


class GateReplaced(Operation[None], name="gate_replaced", protocol=PROTOCOL):
    """Say that the caller has put a gate of this version on the node."""

    node: str
    version: str


class GetMembership(Operation["team.Membership"], name="standing"):
    """Get whether the caller's jobs can start on each node."""


class Leave(Operation[None], name="leave"):
    account: str | None = None  # protocol 7 sends this in place of KeepOut


class GetLogins(Operation["dict[str, str | None]"], name="logins", protocol=PROTOCOL):
    """Get the caller's login on each node that can be joined now. It is None where they have not joined."""


class GetRoster(Operation["team.Roster"], name="roster", protocol=PROTOCOL):
    """Get what `gpu team --json` prints."""


class KeepOut(Operation["list[leases.LeaseView]"], name="keep_out", protocol=PROTOCOL):
    """Refuse an account's requests from now on. Get the leases that it had, as they were."""

    account: str
    force: bool = False  # release its leases; without this, an account that has leases is left alone


class LetBack(Operation[bool], name="let_back", protocol=PROTOCOL):
    """Undo KeepOut. Get whether the account is a member again, or else must join."""

    account: str


class FindWaitingFor(Operation["list[leases.Ahead]"], name="waiting_for", protocol=PROTOCOL):
    """Get the requests and bookings whose owners would be told if this node were removed."""

    node: str
