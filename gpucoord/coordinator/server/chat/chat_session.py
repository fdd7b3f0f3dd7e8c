"""The session in which a Slack account acts for its member."""

import contextlib
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from gpucoord.common.errors import GpuError, NotYours, Unreachable
from gpucoord.coordinator.cycle import Coordinator
from gpucoord.coordinator.fleet.team import Origin
from gpucoord.coordinator.server.session import STOPPING, Session
from gpucoord.model.slack import Link, SlackUser
from gpucoord.model.team import Caller

Answer = TypeVar("Answer")
Operation = TypeVar("Operation")
NOWHERE = Origin("", "Slack")  # No account has this origin, so what needs the coordinator's own shell is refused.
NOT_LINKED = "your Slack account is not linked to a member: run `gpu notify slack` in your shell"


class ChatSession(Session):
    def __init__(self, coordinator: Coordinator, user: SlackUser) -> None:
        super().__init__(coordinator, NOWHERE)
        self.user = user

    @property
    def link(self) -> Link:
        """This is looked up for each check, so that an unlinking or a removal applies at once."""
        if (link := self.ledger.slack.link_of(self.user)) is None:
            raise NotYours(NOT_LINKED)
        self.coordinator.member_access.check_not_kept_out(link.account)
        if link.account not in self.team.accounts:
            raise NotYours(NOT_LINKED)
        return link

    def caller(self) -> Caller:
        self.coordinator.follow_config()
        link = self.link
        return Caller(link.account, link.user, link.account in self.team.admins)

    async def act(
        self, what: str, handler: Callable[[Session, Operation], Awaitable[Answer]], operation: Operation
    ) -> Answer:
        """Carry out an operation with the handler that `gpu` gets. It is on record before anything changes."""
        self.caller()
        if self.coordinator.is_stopping or self.coordinator.succession.successor:
            raise Unreachable(STOPPING)
        self._record("slack_request", what)
        try:
            return await handler(self, operation)
        except GpuError:
            with contextlib.suppress(GpuError):
                self._record("slack_refusal", what)
            raise

    def record_refusal(self, what: str) -> None:
        """Anybody in the workspace can be refused, and events are never deleted. So repeats are left out."""
        if self.coordinator.slack and self.coordinator.slack.is_new_refusal(self.user.id, what):
            with contextlib.suppress(GpuError):
                self._record("slack_refusal", what)

    def _record(self, event: str, what: str) -> None:
        link = self.ledger.slack.link_of(self.user)
        who = f"{link.person} ({self.user.id})" if link else f"{self.user.title}, not linked"
        self.ledger.log_event(None, event, f"{who}: {what}", time.time())
