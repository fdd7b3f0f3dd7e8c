"""Starting the coordinator's process, and stopping it cleanly."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
from pathlib import Path

from gpucoord import __version__
from gpucoord.api.cluster import Greeting
from gpucoord.api.versions import OLDEST_PROTOCOL, PROTOCOL
from gpucoord.common.errors import BadRequest, GpuError
from gpucoord.config.live import LiveConfig
from gpucoord.config.paths import config_path, ledger_path
from gpucoord.coordinator import memory
from gpucoord.coordinator.cycle import Coordinator
from gpucoord.coordinator.fleet.succession import refusal
from gpucoord.coordinator.server.listener import Server
from gpucoord.coordinator.server.slack_start import serve_slack
from gpucoord.ledger.file import open_database, unusable
from gpucoord.ledger.ledger import Ledger
from gpucoord.node_programs.common import host, procs
from gpucoord.node_programs.jobs import inheritance
from gpucoord.notifications.delivery import refuse_unusable_hooks

TRIM_EVERY_S = 10
log = logging.getLogger(__name__)


def serve() -> None:
    """Run until INT or TERM. Leases and their work carry on without the coordinator."""
    config = LiveConfig(config_path())
    path = ledger_path(config.settings)
    with _claim_machine() as listener, open_database(path, socket.gethostname()) as db:
        try:
            ledger = Ledger(db)
        except (ValueError, LookupError, TypeError, BadRequest) as error:  # The file is sound, and its rows are not.
            raise unusable(path, f"it is damaged ({error})") from None
        if ledger.custody.successor:
            raise refusal(ledger.custody.successor)
        if ledger.copied_at is None:  # After a move, grants matter more, and `gpu doctor` names what a hook lacks.
            refuse_unusable_hooks(config, ledger.messages)
        host.allow_many_connections()
        procs.name_this_process(procs.COORDINATOR)
        inheritance.leave_lease(os.getpid())
        logging.basicConfig(format="%(asctime)s %(message)s", level=logging.WARNING)
        logging.getLogger("gpucoord").setLevel(logging.INFO)
        asyncio.run(_run(listener, ledger, path, config))


def _claim_machine() -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(host.socket_name(host.cluster_name()))
    except OSError:
        listener.close()
        raise GpuError("a coordinator already manages this machine: see `gpu status`") from None
    return listener


async def _run(listener: socket.socket, ledger: Ledger, path: Path, config: LiveConfig) -> None:
    address = f"{host.user_name(os.getuid())}@{socket.gethostname()}"
    greeting = Greeting(
        version=__version__, id=ledger.id, address=address, protocol=PROTOCOL, oldest_client=OLDEST_PROTOCOL
    )
    greeting["term"] = ledger.custody.term
    coordinator = Coordinator(ledger, path, config, greeting)
    chatting = asyncio.create_task(serve_slack(coordinator))  # first, so that it gets the first messages too
    cycling = asyncio.create_task(coordinator.run())
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, cycling.cancel)
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, coordinator.fleet.check_term)  # from a later one
    serving = asyncio.create_task(Server(coordinator).run(listener))
    trimming = asyncio.create_task(_keep_small())
    log.info("gpucoord %s serving as %s; ledger %s", __version__, address, path)
    with contextlib.suppress(asyncio.CancelledError):
        await cycling
    for task in (serving, chatting, trimming):
        task.cancel()
    await asyncio.wait([chatting])
    if coordinator.succession.successor:
        raise refusal(coordinator.succession.successor)
    log.info("stopped; running work carries on")


async def _keep_small() -> None:
    while True:
        await asyncio.sleep(TRIM_EVERY_S)
        memory.give_back_unused()
