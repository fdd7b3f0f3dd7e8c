"""What the coordinator remembers of Slack. The ledger stores these as JSON, so a new field needs a default."""

from dataclasses import dataclass

from gpucoord.common.strings import full_name


@dataclass(frozen=True)
class SlackUser:
    workspace: str
    id: str
    name: str  # Its owner can change this, so it is only shown, and decides nothing.

    @property
    def title(self) -> str:
        return f"@{self.name} ({self.id})"

    def is_same(self, other: "SlackUser") -> bool:
        return (self.workspace, self.id) == (other.workspace, other.id)


@dataclass(frozen=True)
class Watch:
    """Somebody's wish to be told once when this many GPUs are free."""

    gpus: int
    until: float


@dataclass(frozen=True)
class Link:
    """A Slack account that acts for a member. `account` and `user` are as in `Caller`."""

    slack: SlackUser
    account: str
    user: str
    watch: Watch | None = None

    @property
    def person(self) -> str:
        return full_name(self.account, self.user)


@dataclass(frozen=True)
class BoardMessage:
    channel: str
    ts: str  # Slack's id for a message
