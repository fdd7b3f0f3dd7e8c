"""Telling people that a node is short of CPUs or RAM. Each person hears of one shortage once."""

from collections.abc import Iterable, Mapping

from gpucoord.common.strings import printable
from gpucoord.common.units import HOUR, format_size
from gpucoord.model.messages import Event, Message, RaisedAlarm
from gpucoord.resources.shortage import Resource, Shortage
from gpucoord.text.lists import first_few

SETTLES = {Resource.CPUS: 4, Resource.RAM: 1}  # A build fills the CPUs for a minute, but a lack of RAM kills at once.
LONGEST_DIP_S = 10.0  # Use varies between readings, and a short dip does not end a shortage.
CALM_S = 6.0 * HOUR  # After this long without it, the same shortage is news again.
MOST_NAMED = 8
MARK = ":short of "


class ShortageAlarms:
    def __init__(self) -> None:
        self._seen: dict[str, tuple[float, float]] = {}  # by subject, when it began and when it was last seen

    def follow(
        self, shortages: Iterable[Shortage], raised: Mapping[str, RaisedAlarm], settle: float, now: float
    ) -> tuple[list[Message], dict[str, RaisedAlarm]]:
        """Return the messages that are due, and the alarms to keep. An alarm lists the people who have been told."""
        messages, alarms = [], dict(raised)
        for shortage in shortages:
            subject = f"{shortage.node}{MARK}{shortage.resource} by {shortage.taker}"
            began, last = self._seen.get(subject, (now, now))
            began = began if 0 <= now - last <= LONGEST_DIP_S else now
            self._seen[subject] = began, now
            told = alarms.get(subject, RaisedAlarm(began, ()))
            untold = tuple(name for name in (shortage.taker, *shortage.slowed) if name not in told.people)
            if untold and now - began >= SETTLES[shortage.resource] * settle:
                messages.append(_message(shortage, untold, now))
                alarms[subject] = RaisedAlarm(told.since, (*told.people, *untold))
        for subject in {*self._seen, *(subject for subject in alarms if MARK in subject)}:
            # After a restart, nobody knows when it was last seen, so the calm begins then.
            if now - self._seen.setdefault(subject, (now, now))[1] >= CALM_S:
                del self._seen[subject]
                alarms.pop(subject, None)
        return messages, alarms


def _message(shortage: Shortage, to: tuple[str, ...], now: float) -> Message:
    """The text is in the past tense, because somebody may read it hours later."""
    taker = shortage.taker
    return Message(
        Event.SHORT_OF_RAM if shortage.resource is Resource.RAM else Event.SHORT_OF_CPUS,
        now,
        to,
        _what_was_taken(shortage, is_to_taker=False),
        "gpu status",
        aside=_harm_and_advice(shortage, to, None),
        other=taker,
        node=shortage.node,
        own_texts={taker: _what_was_taken(shortage, is_to_taker=True)},
        own_asides={reader: _harm_and_advice(shortage, (reader,), reader) for reader in to},
    )


def _what_was_taken(shortage: Shortage, is_to_taker: bool) -> str:
    taken, taker, is_ram = shortage.taken, shortage.taker, shortage.resource is Resource.RAM
    who, whose, has = ("you", "your", "have") if is_to_taker else (taker, f"{taker}'s", "has")

    def amount(figure: float) -> str:
        return format_size(round(figure)) if is_ram else f"{figure:.1f}".removesuffix(".0")

    work = who
    if taken.by_hand > taken.used / 2 and all(lease.request.kind.has_session for lease in taken.leases):
        work = f"{whose} work outside any lease"
    elif len(taken.leases) == 1:
        work = f"{whose} lease {taken.leases[0].label}"
    part = f"{whose} part is {amount(taken.part)}" if taken.part else f"{who} {has} no GPU there"
    took = f"{work} took {amount(taken.used)} of its {amount(shortage.total)}"
    return printable(f"{shortage.node} ran short of {'RAM' if is_ram else 'CPUs'}: {took}, and {part}")


def _harm_and_advice(shortage: Shortage, to: tuple[str, ...], reader: str | None) -> str:
    """`reader` is None for a message that several people read."""
    is_slowed, taker = reader in shortage.slowed, shortage.taker
    work = "your work" if is_slowed else f"the work of {first_few(shortage.slowed, MOST_NAMED)}"
    if shortage.resource is Resource.RAM:
        harm, advice = f"That could slow or kill {work}.", "use less, or lease it with --mem"
    else:
        harm, advice = f"That slowed {work}.", "use fewer workers or threads, or lease them with --cpus"
    return printable(harm + (f" To help, {'you' if reader == taker else taker} can {advice}." if taker in to else ""))
