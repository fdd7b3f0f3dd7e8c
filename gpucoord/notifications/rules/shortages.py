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
    taken, taker, is_ram = shortage.taken, shortage.taker, shortage.resource is Resource.RAM

    def amount(figure: float) -> str:
        return format_size(round(figure)) if is_ram else f"{figure:.1f}".removesuffix(".0")

    whose = ""
    if taken.by_hand > taken.used / 2 and all(lease.request.kind.has_session for lease in taken.leases):
        whose = "'s work outside any lease"
    elif len(taken.leases) == 1:
        whose = f"'s lease {taken.leases[0].label}"
    part = f"{taker}'s part is {amount(taken.part)}" if taken.part else f"{taker} has no GPU there"
    others = first_few(shortage.slowed, MOST_NAMED)
    if is_ram:
        harm, advice = f"The work of {others} could be slowed or killed.", "use less, or lease it with --mem"
    else:
        harm, advice = f"That slowed the work of {others}.", "use fewer workers or threads, or lease them with --cpus"
    return Message(
        Event.SHORT_OF_RAM if is_ram else Event.SHORT_OF_CPUS,
        now,
        to,
        printable(
            f"{shortage.node} ran short of {'RAM' if is_ram else 'CPUs'}: {taker}{whose} took {amount(taken.used)} "
            f"of its {amount(shortage.total)}, and {part}"
        ),
        "gpu status",
        aside=printable(harm + (f" To help, {taker} can {advice}." if taker in to else "")),
        other=taker,
        node=shortage.node,
    )
