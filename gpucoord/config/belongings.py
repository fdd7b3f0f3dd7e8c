"""Collecting the config and the keys for a backup or a copy, and putting them in place on another machine."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from gpucoord.common.errors import BadRequest, GpuError
from gpucoord.config.edit import without_ledger
from gpucoord.config.live import LiveConfig
from gpucoord.config.read import parse, read_text
from gpucoord.model.custody import Belongings, KnownLogin
from gpucoord.model.settings import Settings
from gpucoord.node_programs.common import files, host
from gpucoord.ssh.coordinator_keys import own_key_path


def gate_key_path(ledger: Path) -> Path:
    return Path(f"{ledger}.key")


def collect(config: LiveConfig, ledger: Path, owner: str, known_logins: Mapping[str, KnownLogin]) -> Belongings:
    secrets = {key: text for key, path in _secret_files(config.settings) if (text := _read(path))}
    keys = _read(gate_key_path(ledger)), _read(Path(own_key_path()))
    return Belongings(config.text, owner, host.user_name(os.getuid()), *keys, secrets, dict(known_logins))


def usable_here(config: str, tell: Callable[[str], None]) -> str:
    """Return the config without its place for the ledger, if that is on a disk which this machine lacks."""
    if (chosen := parse(config).coordinator.ledger) and not os.access(Path(chosen).parent, os.W_OK):
        tell(f"{Path(chosen).parent} cannot be written to here, so the ledger goes to its usual place")
        return without_ledger(config)
    return config


def put_own_key(belongings: Belongings) -> None:
    """A key that this machine has already stays, because nodes may know only that one."""
    if belongings.own_key and not os.path.exists(own_key_path()):
        put_file(belongings.own_key, Path(own_key_path()))


def put_secrets(belongings: Belongings, settings: Settings, ledger: Path) -> None:
    put_own_key(belongings)
    if belongings.gate_key:
        put_file(belongings.gate_key, gate_key_path(ledger))
    for key, path in _secret_files(settings):
        if key in belongings.hook_secrets and not path.exists():
            with contextlib.suppress(GpuError):  # Grants matter more, and `gpu doctor` names the missing file.
                put_file(belongings.hook_secrets[key], path)


def _secret_files(settings: Settings) -> Iterator[tuple[str, Path]]:
    secrets = (secret for hook in settings.hooks for secret in (hook.url, hook.secret))
    return ((secret.key, Path(secret.file)) for secret in secrets if secret and secret.file)


def _read(path: Path) -> str | None:
    try:
        return read_text(path) or None
    except BadRequest:
        return None


def put_file(text: str, path: Path) -> Path | None:
    """Write a private file. Return where the file that was there is kept, if it had another text."""
    path = path.resolve()  # a link into a dotfiles repository must stay a link
    if _read(path) == (text or None):
        return None
    aside = Path(f"{path}.replaced-{time.strftime('%F-%H%M%S')}-{os.getpid()}") if path.exists() else None
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if aside:
            files.write(str(aside), path.read_bytes())
        files.write(str(path), text, durable=True)
    except OSError as error:
        raise GpuError(f"cannot write {path}: {error.strerror}") from None
    return aside
