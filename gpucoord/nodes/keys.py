"""The coordinator's ssh keys: one that teammates hold to their gates, and one for its own account."""

import os
import subprocess
from pathlib import Path

from gpucoord.model.errors import GpuError
from gpucoord.nodes.payload import host


def own_key_path() -> Path:
    """Where `gpu init` has made one, it is offered at each of this account's logins."""
    return Path(host.state_dir(), "own-key")


def ensure_key(path: Path) -> str:
    """Returns the public half."""
    try:
        if not path.exists():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            _keygen("-q", "-t", "ed25519", "-N", "", "-C", "", "-f", path)
        return " ".join(_keygen("-y", "-P", "", "-f", path).split()[:2])
    except subprocess.CalledProcessError as error:
        raise GpuError(f"cannot use the key {path}: {os.fsdecode(error.stderr).strip()}") from None
    except OSError as error:
        raise GpuError(f"cannot make the key {path}: {error}. Is openssh-client installed?") from None


def _keygen(*words: str | Path) -> str:
    result = subprocess.run(["ssh-keygen", *words], stdin=subprocess.DEVNULL, capture_output=True, check=True)
    return result.stdout.decode()
