"""Requests that involve a booking: whose a new booking is, whether it is within the limits, and what --in means."""

from dataclasses import replace

from gpucoord.common.errors import BadRequest, NotYours
from gpucoord.common.strings import commas, count, excerpt, full_name
from gpucoord.common.units import format_duration
from gpucoord.coordinator.fleet.team import LONGEST_NAME
from gpucoord.coordinator.lease_lookup import find
from gpucoord.ledger.ledger import Ledger
from gpucoord.model.lease import Lease
from gpucoord.model.request import Staging
from gpucoord.model.snapshot import Snapshot
from gpucoord.model.team import Caller
from gpucoord.resources.feasibility import suitable_gpus
from gpucoord.scheduler import booking_limits


def for_somebody(lease: Lease, admin: Caller, accounts: list[str], snapshot: Snapshot) -> Lease:
    """Return a booking with --for as that person's. It starts nothing, so nothing runs as them."""
    name = (lease.request.booked_for or "").strip()
    people = {*accounts, admin.name, *snapshot.history.people, *(each.owner for each in snapshot.leases)}
    people = {each for each in people if each.partition("/")[0] in accounts}
    if name not in people and len(found := [each for each in people if each.partition("/")[2] == name]) == 1:
        name = found[0]
    account, slash, user = name.partition("/")
    if account not in accounts or (slash and not (0 < len(user) <= LONGEST_NAME and user.isprintable())):
        raise BadRequest(
            f"no member is called {excerpt(name)!r}; the names are {commas(sorted(people))}. "
            "A newcomer must run `gpu join` first, and a person on a shared account is written ACCOUNT/NAME"
        )
    user = full_name(account, user) if user in accounts else user or account  # as `Team.identify` writes it
    admission = replace(lease.admission, booked_by=admin.name)
    return replace(lease, account=account, user=user, admission=admission, staging=Staging())


def check_limits(
    booking: Lease, caller: Caller, may_pass: bool, ledger: Ledger, snapshot: Snapshot, now: float
) -> str | None:
    """Refuse a new or extended booking that is over a limit. With `may_pass`, return that limit in words."""
    past = ledger.past_bookings(booking.account, now - booking_limits.REMEMBERED_S)
    if not (excess := booking_limits.excess(booking, past, snapshot, caller.is_admin and caller.owns(booking), now)):
        return None
    if may_pass and not excess.is_hard:
        return excess.cause
    fix = "Book less, or release another booking"
    if not (excess.is_hard or caller.is_admin) and booking.id in ledger.live:
        fix += ". An admin can extend it further"
    elif not excess.is_hard:
        who = "As an admin, you" if caller.is_admin else "An admin"
        fix += f". {who} can pass this limit with `gpu reserve --at WHEN --for {booking.owner}`"
    raise BadRequest(f"{excess.cause}. {fix}")


def inside_booking(lease: Lease, ledger: Ledger, snapshot: Snapshot, now: float) -> Lease:
    """Return a request with --in, kept to its booking's node. Refuse one that could never run in that booking."""
    booking, request = find(ledger, str(lease.request.booking)), lease.request
    label = f"booking {booking.label}"
    if not booking.request.start_at:
        raise BadRequest(
            f"lease {booking.label} is not a booking: make one with `gpu reserve --at`, "
            f"or run a command in that lease now with `gpu exec {booking.label} -- COMMAND`"
        )
    if booking.owner != lease.owner:
        raise NotYours(f"{label} is {booking.owner}'s, and you are {lease.owner}: only its owner can run work in it")
    if not booking.is_open_booking(now):
        raise BadRequest(f"{label} has ended: leave out --in, or make another booking")
    name = booking.node or booking.admission.booked_on or ""
    if not (node := snapshot.node(name)):
        raise BadRequest(f"{label} is on {name}, which is not a node now: release it, and make another booking")
    if not lease.may_use(name) or (request.on and name not in request.on):
        raise BadRequest(f"{label} is on {name}: " + ("leave out --on" if request.on else f"run this on {name}"))
    if request.needs.gpus > booking.needs.gpus:
        raise BadRequest(f"{label} has only {count(booking.needs.gpus, 'GPU')}: ask for fewer, or leave out --in")
    if (request.time_s or 0) > (length := booking.booking_end - booking.waiting_since) + 1:
        raise BadRequest(f"{label} lasts only {format_duration(length)}: give a shorter --time, or none")
    if request.needs.gpu_ids and not (booking.gpus or booking.needs.gpu_ids):
        raise BadRequest(f"the GPUs of {label} are chosen when it begins: use -g in place of --gpu-ids")
    uuids = {gpu.uuid for gpu in booking.gpus or suitable_gpus(booking.needs, node)}
    if sum(gpu.uuid in uuids for gpu in suitable_gpus(request.needs, node)) < request.needs.gpus:
        raise BadRequest(f"the GPUs of {label} do not match --gpu-ids, --type, --min-mem or --share: leave that out")
    return replace(lease, staging=replace(lease.staging, nodes=(name,)))
