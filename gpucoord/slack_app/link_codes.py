"""The one-time codes that link a Slack account to a member.

The code goes from the member's shell to Slack. The other way round, anybody could say "please run this command" and
get a teammate's rights. A code also does nothing by itself: the shell that got it must accept the Slack account.
"""

import asyncio
import secrets
from dataclasses import dataclass, field

from gpucoord.common.errors import BadRequest, NotYours
from gpucoord.common.units import MINUTE
from gpucoord.model.slack import SlackUser

LETTERS = "ABCDEFGHJKMNPQRSTUVWXYZ23456789"  # without those that look alike
LENGTH = 10  # about 50 bits
LIFETIME_S = 10.0 * MINUTE
MOST_GUESSES = 5  # for each Slack account, in the lifetime of a code
MOST_OFFERS = 1000


@dataclass
class Offer:
    code: str = field(repr=False)
    expires_at: float
    claimant: SlackUser | None = None
    is_over: asyncio.Event = field(default_factory=asyncio.Event)  # It was claimed, or a new one has replaced it.


class LinkCodes:
    def __init__(self) -> None:
        self._offers: dict[str, Offer] = {}  # by person
        self._guesses: list[tuple[str, float]] = []  # a Slack account's id, and when it typed a wrong code

    def offer(self, person: str, now: float) -> Offer:
        self._offers = {name: each for name, each in self._offers.items() if now < each.expires_at}
        if earlier := self._offers.pop(person, None):
            earlier.is_over.set()
        if len(self._offers) >= MOST_OFFERS:
            raise BadRequest("too many codes are waiting to be used: try again in 10 minutes")
        code = "".join(secrets.choice(LETTERS) for _ in range(LENGTH))
        self._offers[person] = Offer(f"{code[: LENGTH // 2]}-{code[LENGTH // 2 :]}", now + LIFETIME_S)
        return self._offers[person]

    def find(self, person: str, code: str, now: float) -> Offer:
        offer = self._offers.get(person)
        if offer is None or now >= offer.expires_at or not _matches(offer, code):
            raise BadRequest("that code has expired, or a newer one has replaced it: run `gpu notify slack` again")
        return offer

    def claim(self, typed: str, user: SlackUser, now: float) -> str:
        """Use up a code, and return the person whom it was given to."""
        self._guesses = [(who, at) for who, at in self._guesses if 0 <= now - at < LIFETIME_S]
        if sum(who == user.id for who, _ in self._guesses) >= MOST_GUESSES:
            raise NotYours("you have typed too many wrong codes: try again in 10 minutes")
        for person, offer in self._offers.items():
            if now < offer.expires_at and not offer.claimant and _matches(offer, typed):
                offer.claimant = user
                offer.is_over.set()
                return person
        self._guesses.append((user.id, now))
        raise NotYours("that code is wrong, used or too old: run `gpu notify slack` in your shell for a new one")

    def withdraw(self, person: str, offer: Offer) -> None:
        if self._offers.get(person) is offer:
            del self._offers[person]


def _matches(offer: Offer, typed: str) -> bool:
    letters = "".join(filter(str.isalnum, typed.upper()))
    return secrets.compare_digest(offer.code.replace("-", "").encode(), letters.encode(errors="replace"))
