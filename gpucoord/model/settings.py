"""The settings that are read from the config. `config.example.toml` explains each value."""

from dataclasses import dataclass, field

from gpucoord.common.units import DAY, HOUR, MINUTE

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
    copies: int = 2
    public_status: bool = True
    may_join: tuple[str, ...] | None = None  # None lets every account join


@dataclass(frozen=True)
class Policy:
    kill_after: float = 60.0
    empty_limit: float = 4.0 * HOUR
    ignore_processes: tuple[str, ...] = ()
    ignore_memory: int = 256
    half_life: float = 7.0 * DAY
    idle_after: float = 30.0 * MINUTE
    grace: float = 15.0 * MINUTE
    hold_limit: float = 4.0 * HOUR
    restart_after: float = 10.0
    restart_limit: int = 5
    cap: int | None = None
    hard_cap: int | None = None
    max_time: float | None = None
    booked_hours: float = 400


@dataclass(frozen=True)
class Quota:
    """The share and the limits of a person, of a group, or of each person on one node."""

    weight: float | None = None
    guarantee: int | None = None
    cap: int | None = None
    hard_cap: int | None = None
    max_time: float | None = None
    members: tuple[str, ...] = ()
    booked_hours: float | None = None


@dataclass(frozen=True)
class Quotas:
    users: dict[str, Quota] = field(default_factory=dict)
    groups: dict[str, Quota] = field(default_factory=dict)
    nodes: dict[str, Quota] = field(default_factory=dict)


@dataclass(frozen=True)
class NoticeSettings:
    long_job: float = 10.0 * MINUTE
    settle: float = 30.0
    digest: bool = False
    member_servers: tuple[str, ...] = ()


@dataclass(frozen=True)
class Prices:
    gpu_hour: dict[str, float] = field(default_factory=dict)  # by type of GPU, or "other"
    kwh: float | None = None
    currency: str = ""


@dataclass(frozen=True)
class SlurmSettings:
    ssh: str = LOCAL
    python: str = "python3"
    options: tuple[str, ...] = ()


@dataclass(frozen=True)
class SlackSettings:
    tokens_file: str
    channel: str | None = None  # where the board is
    api_url: str = "https://slack.com/api/"


@dataclass(frozen=True)
class Secret:
    """Where to find a secret. Exactly one of `text`, `env` and `file` is set."""

    key: str  # the config key that errors name
    text: str | None = field(default=None, repr=False)
    env: str | None = None
    file: str | None = None


@dataclass(frozen=True)
class Hook:
    destination: str  # the hook's name in the ledger, which reveals no secret
    label: str  # the hook's name in messages
    kind: str
    url: Secret | None = None
    secret: Secret | None = None
    command: tuple[str, ...] = field(default=(), repr=False)
    events: tuple[str, ...] = ()
    users: tuple[str, ...] = ()
    timeout: float = 10.0
    person: str | None = None  # whose own destination this is, as in `ann` or `lab/kim`
    servers: tuple[str, ...] = ()  # those that a person's URL may lead to, besides the public services


@dataclass(frozen=True)
class Settings:
    coordinator: CoordinatorSettings = field(default_factory=CoordinatorSettings)
    policy: Policy = field(default_factory=Policy)
    nodes: tuple[NodeSpec, ...] = ()
    quotas: Quotas = field(default_factory=Quotas)
    notices: NoticeSettings = field(default_factory=NoticeSettings)
    hooks: tuple[Hook, ...] = ()
    handles: dict[str, dict[str, str]] = field(default_factory=dict)  # for mentions: by kind of hook, then by person
    prices: Prices = field(default_factory=Prices)
    backend: str = "ssh"
    slurm: SlurmSettings = field(default_factory=SlurmSettings)
    slack: SlackSettings | None = None
    unused: tuple[str, ...] = ()  # keys that are set, and have no effect
