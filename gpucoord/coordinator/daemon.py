"""The coordinator as a process: from claiming the machine to a clean exit."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
from functools import partial
from pathlib import Path

from gpucoord import __version__
from gpucoord.config.paths import config_path, ledger_path
from gpucoord.coordinator.cycle import Coordinator
from gpucoord.coordinator.live_config import LiveConfig
from gpucoord.coordinator.server import LONGEST_REQUEST, serve_client
from gpucoord.ledger.file import open_database
from gpucoord.ledger.ledger import Ledger
from gpucoord.model.errors import GpuError
from gpucoord.nodes.payload import files, host, procs

log = logging.getLogger(__name__)


def serve(take_over: bool = False) -> None:
    """Run until INT or TERM. Leases and their work carry on without us."""
    config = LiveConfig(config_path())
    path = ledger_path(config.settings)
    with _claim_machine() as listener, open_database(path, socket.gethostname(), take_over) as db:
        files.remove(host.managed_by_path(host.cluster_name()))
        procs.name_this_process(procs.COORDINATOR)
        logging.basicConfig(format="%(asctime)s %(message)s", level=logging.WARNING)
        logging.getLogger("gpucoord").setLevel(logging.INFO)
        asyncio.run(_run(listener, Ledger(db), path, config))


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
    coordinator = Coordinator(ledger, config, {"version": __version__, "id": ledger.id, "address": address})
    cycling = asyncio.create_task(coordinator.run())
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, cycling.cancel)
    server = await asyncio.start_unix_server(
        partial(serve_client, coordinator, path), sock=listener, limit=LONGEST_REQUEST, backlog=512
    )
    log.info("gpucoord %s serving as %s; ledger %s", __version__, address, path)
    with contextlib.closing(server), contextlib.suppress(asyncio.CancelledError):
        await cycling
    log.info("stopped; running work carries on")
