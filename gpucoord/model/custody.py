"""Who is in charge of a ledger, where its copies are, and what goes with each copy."""

from dataclasses import dataclass, field

from gpucoord.model.settings import NodeSpec


@dataclass(frozen=True)
class Successor:
    number: int  # of its term
    address: str


@dataclass(frozen=True)
class Move:
    """Accounts are named as on the first coordinator's machine. After a move, logins may have other names."""

    node: str | None  # where the coordinator is now
    login: str  # the coordinator's there
    owner: str  # the name of that login in the ledger


@dataclass(frozen=True)
class Custody:
    """The ledger stores this as JSON, so a new field needs a default."""

    term: int = 0  # Nodes obey the coordinator that has the highest.
    successor: Successor | None = None
    move: Move | None = None
    boot_id: str | None = None  # of the coordinator's machine, when the nodes last confirmed its term
    copies_on: tuple[NodeSpec, ...] = ()  # the nodes that have a copy, or a part of one
    last_id: int = 0  # Ids up to this one may have been given to leases that the ledger has lost.
    has_skipped_ids: bool = False  # False in a new copy, whose `last_id` is still the earlier coordinator's.
    lost_since: float | None = None  # It is set in a copy, until people have been told.
    recovered: tuple[str, ...] = ()  # the nodes whose work a restored ledger knows again


@dataclass(frozen=True)
class KnownLogin:
    """How the coordinator has reached a node, without the names in its own ssh config."""

    login: str
    hostname: str
    port: int
    host_key: str | None


@dataclass(frozen=True)
class CopyPlace:
    """Every node knows where the copies are, so that any node can take over."""

    spec: NodeSpec
    known_login: KnownLogin | None


@dataclass(frozen=True)
class Belongings:
    """What a coordinator needs besides its ledger. Backups and copies store this, so a new field needs a default."""

    config: str
    owner: str = ""
    login: str = ""
    gate_key: str | None = field(default=None, repr=False)
    own_key: str | None = field(default=None, repr=False)
    hook_secrets: dict[str, str] = field(default_factory=dict, repr=False)  # by the config key that names the file
    known_logins: dict[str, KnownLogin] = field(default_factory=dict)  # by node


@dataclass(frozen=True)
class CopyLabel:
    """Describes a copy on a node. Nodes store this, so a new field needs a default."""

    name: str  # of its files
    size: int  # how many bytes of its rows are whole
    ledger: str
    node: str
    term: int
    newest_event: int
    at: float  # when the ledger last had just these rows
    belongings: Belongings
    is_final: bool = False  # The coordinator was stopped, and had no later changes.


@dataclass(frozen=True)
class LostJob:
    owner: str
    submitted_at: float
