"""The coordinator's socket: a greeting, then one JSON line in and one out, for as long as the client stays."""

import asyncio
import contextlib
import json
import logging
import socket
from collections import Counter
from collections.abc import Mapping

from gpucoord import __version__
from gpucoord.api import operations as ops
from gpucoord.api.wire import UnknownRequest, read_operation
from gpucoord.common.errors import BadRequest, GpuError, KeptOut, Unreachable
from gpucoord.coordinator.cycle import Coordinator
from gpucoord.coordinator.fleet.team import Origin
from gpucoord.coordinator.rate_limits import LONGEST_REQUEST, REQUEST_S
from gpucoord.coordinator.server.operations import (
    admin,
    batch_jobs,
    destinations,
    history,
    leases,
    maintenance,
    partial_release,
    people,
    requests,
    slack,
    status,
    team,
    visitors,
)
from gpucoord.coordinator.server.session import STOPPING, Session
from gpucoord.node_programs.common import host
from gpucoord.node_programs.probe.socket_proxy import MOST_CONNECTIONS, TOO_MANY_CONNECTIONS
from gpucoord.nodes.client_relay import LINK_LOST

HANDLERS = dict(
    [
        ops.GetStatus.answered_by(status.status),
        ops.GetRoutes.answered_by(status.routes),
        ops.WatchCluster.answered_by(status.watch),
        ops.GetSoonest.answered_by(status.soonest),
        ops.GetRules.answered_by(status.rules),
        ops.PreviewRequest.answered_by(requests.preview),
        ops.Submit.answered_by(requests.submit),
        ops.AddNodes.answered_by(requests.add_nodes),
        ops.PrepareRetry.answered_by(requests.prepare_retry),
        ops.FindAdoptable.answered_by(requests.adoptable),
        ops.GetAdvice.answered_by(requests.advise),
        ops.Track.answered_by(leases.track),
        ops.GetMyLeases.answered_by(leases.mine),
        ops.GetSweepMembers.answered_by(leases.members),
        ops.GetUsage.answered_by(history.usage),
        ops.Release.answered_by(leases.release),
        ops.Extend.answered_by(leases.extend),
        ops.GiveBack.answered_by(partial_release.give_back),
        ops.SendSignal.answered_by(batch_jobs.send_signal),
        ops.Requeue.answered_by(batch_jobs.requeue),
        ops.TakeNotices.answered_by(leases.notices),
        ops.CheckDestinations.answered_by(destinations.check),
        ops.SetOwnUrl.answered_by(destinations.set_url),
        ops.RemoveOwnUrl.answered_by(destinations.remove_url),
        ops.SearchHistory.answered_by(history.history),
        ops.MakeReport.answered_by(history.report),
        ops.Drain.answered_by(admin.drain),
        ops.PlanMaintenance.answered_by(maintenance.plan),
        ops.Resume.answered_by(maintenance.resume),
        ops.SetBoost.answered_by(admin.boost),
        ops.CheckHooks.answered_by(admin.hooks),
        ops.BackUp.answered_by(admin.backup),
        ops.GetStandby.answered_by(admin.standby),
        ops.ShutDown.answered_by(admin.shutdown),
        ops.OfferSlackCode.answered_by(slack.offer_code),
        ops.AwaitSlackClaim.answered_by(slack.await_claim),
        ops.FinishSlackLink.answered_by(slack.finish_link),
        ops.UnlinkSlack.answered_by(slack.unlink),
        ops.CheckSlack.answered_by(slack.check),
        ops.Invite.answered_by(team.invite),
        ops.Vouch.answered_by(team.vouch),
        ops.TryGates.answered_by(team.try_gates),
        ops.GateReplaced.answered_by(team.gate_replaced),
        ops.GetMembership.answered_by(team.membership),
        ops.Leave.answered_by(team.leave),
        ops.GetLogins.answered_by(team.logins),
        ops.GetRoster.answered_by(people.roster),
        ops.KeepOut.answered_by(people.keep_out),
        ops.LetBack.answered_by(people.let_back),
        ops.FindWaitingFor.answered_by(people.waiting_for),
    ]
)
log = logging.getLogger(__name__)


class Server:
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._open: Counter[Origin] = Counter()

    async def run(self, listener: socket.socket) -> None:
        server = await asyncio.start_unix_server(self._serve_local, sock=listener, limit=LONGEST_REQUEST, backlog=512)
        with contextlib.closing(server):
            async with asyncio.TaskGroup() as tasks:
                while True:
                    client, origin = await self._coordinator.node_events.relayed.get()
                    streams = await asyncio.open_unix_connection(sock=client, limit=LONGEST_REQUEST)
                    tasks.create_task(self._serve(origin, *streams))

    async def _serve_local(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        await self._serve(Origin(host.user_name(host.peer_uid(writer.get_extra_info("socket")))), reader, writer)

    async def _serve(self, origin: Origin, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._open[origin] += 1
        try:
            if self._open[origin] > MOST_CONNECTIONS:
                raise Unreachable(TOO_MANY_CONNECTIONS)
            if origin.node is None:  # A node's probe greets its own callers.
                _send(writer, self._coordinator.greeting)
            with contextlib.closing(Session(self._coordinator, origin)) as session:
                await _converse(session, reader, writer)
        except GpuError as error:
            _send(writer, _refusal(error))
        except (OSError, asyncio.CancelledError):
            pass
        finally:
            self._open -= Counter([origin])
            if writer.transport.get_write_buffer_size():  # The client does not read, so a close would wait for ever.
                writer.transport.abort()
            writer.close()


async def _converse(session: Session, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    line = await _read_line(reader, session, REQUEST_S)
    while line:
        # Keep listening while we answer: some answers take days, and the client may hang up first.
        answer = asyncio.create_task(_answer(session, line))
        following = asyncio.create_task(_read_line(reader, session, None))
        try:
            await asyncio.wait([answer, following], return_when=asyncio.FIRST_COMPLETED)
            if not answer.done() and not following.result():
                return
            _send(writer, await answer)
            await writer.drain()
            line = await following
        finally:
            answer.cancel()
            if not following.cancel() and not following.cancelled():
                following.exception()  # Otherwise asyncio logs it as never retrieved.


async def _read_line(reader: asyncio.StreamReader, session: Session, patience: float | None) -> bytes:
    """Return the next request, or nothing if the client has gone."""
    try:
        async with asyncio.timeout(patience):
            line = await reader.readexactly(1)
        async with asyncio.timeout(REQUEST_S):
            line += b"" if line == b"\n" else await reader.readuntil(b"\n")
    except TimeoutError:
        raise Unreachable(f"the coordinator waited {REQUEST_S}s for a whole request: try again") from None
    except asyncio.LimitOverrunError:
        raise BadRequest(f"a request may be at most {LONGEST_REQUEST} bytes long") from None
    except (OSError, asyncio.IncompleteReadError):
        return b""
    session.will_return = line == LINK_LOST
    return b"" if session.will_return else line


async def _answer(session: Session, line: bytes) -> dict[str, object]:
    try:
        operation, session.gpu_user, version = read_operation(line)
        if session.coordinator.is_stopping:  # The copies are getting their last changes.
            raise Unreachable(STOPPING)
        session.coordinator.rates.count(session.origin, operation)
        session.coordinator.member_access.admit(session.origin, session.gpu_user, version, operation)
        handler = visitors.handler_for(session, type(operation)) or HANDLERS[type(operation)]
        return {"result": await handler(session, operation)}
    except UnknownRequest:
        fix = f"If your gpu is newer, {session.team.owner} must upgrade the coordinator and restart it"
        return _refusal(BadRequest(f"the coordinator, version {__version__}, does not know this request. {fix}"))
    except GpuError as error:
        return _refusal(error)
    except Exception as error:  # One bad request must not end the coordinator.
        log.exception("a request failed")
        return _refusal(GpuError(f"the coordinator could not do that ({error!r}); its log has the details"))


def _send(writer: asyncio.StreamWriter, message: Mapping[str, object]) -> None:
    if not writer.is_closing():
        writer.write(json.dumps(message).encode() + b"\n")


def _refusal(error: GpuError) -> dict[str, object]:
    return {"error": str(error), "code": error.exit_code, **({"kept_out": True} if isinstance(error, KeptOut) else {})}
