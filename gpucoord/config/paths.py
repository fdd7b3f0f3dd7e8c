"""Where the config, the ledger and the coordinator's log are."""

from pathlib import Path

from gpucoord.model.settings import Settings
from gpucoord.nodes.payload import host


def config_path() -> Path:
    return Path(host.config_file()).absolute()


def ledger_path(settings: Settings) -> Path:
    return Path(settings.coordinator.ledger or _state_file("ledger", ".db"))


def log_path() -> Path:
    return _state_file("coordinator", ".log")


def _state_file(stem: str, suffix: str) -> Path:
    cluster = host.cluster_name(default="").replace("/", "_")
    return Path(host.state_dir(), f"{stem}-{cluster}{suffix}" if cluster else stem + suffix)
