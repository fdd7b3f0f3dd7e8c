"""How much one person may book: their soft caps at any moment, and `booked_hours` in all."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gpucoord.common.strings import count, names_of
from gpucoord.common.units import DAY, HOUR
from gpucoord.model.lease import Lease
from gpucoord.model.snapshot import Snapshot
from gpucoord.scheduler.order.quotas import Cap, node_caps, terms_of
from gpucoord.scheduler.placement.bookings import overlap
from gpucoord.text.lists import first_few

# Without this memory, somebody could keep GPUs for ever by booking the next day again and again.
REMEMBERED_S = 7 * DAY
# Even the shortest booking keeps long work off its GPUs beforehand, so many short ones must not be cheap.
SHORTEST_S = 6 * HOUR
MOST_NAMED = 5


class Excess(NamedTuple):
    cause: str
    is_hard: bool = False  # not even an admin may pass it


def excess(booking: Lease, past: Iterable[Lease], snapshot: Snapshot, is_admin: bool, now: float) -> Excess | None:
    """Return the limit that a new or extended booking would pass. `past` has its account's ended bookings."""
    others = [each for each in snapshot.leases if each.request.start_at and each.id != booking.id]
    return _over_cap(booking, others, snapshot) or _over_hours(booking, [*others, *past], snapshot, is_admin, now)


def _over_cap(booking: Lease, others: Sequence[Lease], snapshot: Snapshot) -> Excess | None:
    boosts = (each for each in snapshot.boosts if each.until >= booking.booking_end)
    is_boosted = any(each.name in names_of(booking.owner) for each in boosts)
    for cap in sorted(_caps_of(booking, snapshot), key=lambda cap: not cap.is_hard):
        rivals = [each for each in others if overlap(booking, each) and cap.pool in _pools_of(each, snapshot)]
        # The most GPUs are booked at a moment when some booking begins.
        moments = (max(each.waiting_since, booking.waiting_since) for each in (booking, *rivals))
        total = max(_booked_at(moment, [booking, *rivals]) for moment in moments)
        if total > cap.gpus and (cap.is_hard or not is_boosted):
            beside = f" with lease {_some(rivals)}" if rivals else ""
            return Excess(
                f"that would book {count(total, 'GPU')} at once{beside}, which is more than {cap}", cap.is_hard
            )
    return None


def _caps_of(booking: Lease, snapshot: Snapshot) -> list[Cap]:
    on_node = node_caps(booking.owner, booking.node or booking.admission.booked_on or "", snapshot.quotas)
    return [*terms_of(booking.owner, snapshot.policy, snapshot.quotas).caps, *on_node]


def _pools_of(booking: Lease, snapshot: Snapshot) -> set[tuple[str, ...]]:
    return {cap.pool for cap in _caps_of(booking, snapshot)}


def _booked_at(moment: float, bookings: Iterable[Lease]) -> int:
    return sum(each.needs.gpus for each in bookings if each.waiting_since <= moment < each.booking_end)


def _over_hours(
    booking: Lease, others: Sequence[Lease], snapshot: Snapshot, is_admin: bool, now: float
) -> Excess | None:
    users = snapshot.quotas.users

    def holder_of_limit(lease: Lease) -> str:
        """Anybody can pick a new $GPU_USER, so an account's people share one limit unless the config names them.

        On an admin's account everybody may pass the limit anyway, so there each person has their own.
        """
        has_own = lease.owner in users and users[lease.owner].booked_hours is not None
        return lease.owner if has_own or is_admin else lease.account

    who = holder_of_limit(booking)
    own = (users[name].booked_hours for name in names_of(who) if name in users)
    limit = next((hours for hours in own if hours is not None), snapshot.policy.booked_hours)
    counted = [each for each in others if each.account == booking.account and holder_of_limit(each) == who]
    this, rest = gpu_hours(booking, now), sum(gpu_hours(each, now) for each in counted)
    if round(this + rest, 3) <= limit:
        return None
    counts_as = f"{this:.1f}".removesuffix(".0")
    cause = f"{who} may book {limit:g} GPU-hours (booked_hours), and this booking counts as {counts_as}"
    if booking.booking_end - booking.waiting_since < SHORTEST_S:
        cause += f", because each counts as at least {SHORTEST_S // HOUR}h long"
    if counted:
        days = REMEMBERED_S // DAY
        cause += f". {rest:.0f} are booked already, or were used in the last {days} days (lease {_some(counted)})"
    return Excess(cause)


def gpu_hours(booking: Lease, now: float) -> float:
    """Return how much of the limit a booking takes."""
    start, end = booking.waiting_since, booking.booking_end
    if booking.ended_at is None:
        return booking.needs.gpus * max(end - start, SHORTEST_S) / HOUR
    # The jobs of a booking that was released go on until its end, so their GPUs count until then.
    start = max(start, now - REMEMBERED_S)
    used = len(booking.unlent_gpus) * max(0, min(end, booking.ended_at) - start)
    return (used + len(booking.lent) * max(0, end - start)) / HOUR


def _some(leases: Sequence[Lease]) -> str:
    return first_few([each.label for each in leases], MOST_NAMED)
