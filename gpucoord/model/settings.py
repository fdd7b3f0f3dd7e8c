"""The config, as understood. `config.example.toml` explains each value."""

from dataclasses import dataclass, field

from gpucoord.model.units import HOUR

LOCAL = "local"


@dataclass(frozen=True)
class NodeSpec:
    name: str
    ssh: str
    probe: str = "auto"
    python: str = "python3"


@dataclass(frozen=True)
class CoordinatorSettings:
    poll: float = 2.0
    timeout: float = 15.0
    ledger: str | None = None
    admins: tuple[str, ...] = ()


@dataclass(frozen=True)
class Policy:
    kill_after: float = 60.0
    empty_limit: float = 4.0 * HOUR
    ignore_processes: tuple[str, ...] = ()
    ignore_memory: int = 256


@dataclass(frozen=True)
class Settings:
    coordinator: CoordinatorSettings = field(default_factory=CoordinatorSettings)
    policy: Policy = field(default_factory=Policy)
    nodes: tuple[NodeSpec, ...] = ()
    unused: tuple[str, ...] = ()  # reserved keys that are set, and have no effect
