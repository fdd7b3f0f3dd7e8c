"""One of the caller's leases in words, with its buttons."""

import time

from gpucoord.api.leases import LeaseView
from gpucoord.common.strings import commas, excerpt
from gpucoord.common.units import MINUTE
from gpucoord.coordinator.server.chat.chat_session import ChatSession
from gpucoord.coordinator.server.operations.leases import live_view
from gpucoord.model.lease import Lease, Reclaim, State
from gpucoord.slack_app import blocks, buttons
from gpucoord.slack_app.blocks import Block
from gpucoord.slack_app.overview import time_left, whole_minutes
from gpucoord.text import describe

LONGEST_CARD = 500


def title(lease: Lease) -> str:
    name = lease.request.name
    return f"{'sweep' if lease.is_sweep else 'lease'} {lease.label}" + (f" ({excerpt(name, 40)})" if name else "")


def own_leases(session: ChatSession) -> list[Lease]:
    """Return what `/gpu mine` lists, the most urgent first."""
    caller = session.caller()
    live = (lease for lease in session.ledger.live.values() if caller.owns(lease) and not lease.sweep)
    return sorted(live, key=lambda lease: (not lease.reclaim_at, not lease.holding))


def card(session: ChatSession, lease: Lease) -> list[Block]:
    now, view = time.time(), live_view(session, session.caller(), lease)
    text = blocks.without_paths(f"{blocks.capital(title(lease))} {_condition(lease, view, now)}.")
    offered = buttons.for_lease(lease, now, is_asked=lease.reclaim is Reclaim.IDLE)
    return [blocks.plain(excerpt(text, LONGEST_CARD)), *offered]


def _condition(lease: Lease, view: LeaseView, now: float) -> str:
    if lease.ended_at:
        when = "just now" if now - lease.ended_at < MINUTE else f"{whole_minutes(now - lease.ended_at)} ago"
        return f"ended {when}: {describe.ending(view)}"
    if lease.is_sweep:
        return f"has {describe.progress(view)}{_place_in_line(view)}"
    if lease.state is State.STOPPING:
        return f"is stopping on {describe.where(view)}"
    if lease.holding:
        is_kept = not lease.expires_at and (lease.kept_until or 0) > now
        kept = f"kept for {whole_minutes((lease.kept_until or 0) - now)} even if empty" if is_kept else None
        facts = [f"is {lease.state} on {describe.where(view)}", time_left(lease, now), kept, describe.idle_time(view)]
        return commas(filter(None, facts)) + (f". It is {warning}" if (warning := describe.warning(view)) else "")
    length = f" for {whole_minutes(lease.request.time_s)}" if lease.request.time_s else ""
    if lease.request.start_at and lease.request.start_at > now:
        return f"is booked: {describe.wants(view)}{length}, in {whole_minutes(lease.request.start_at - now)}"
    return f"waits for {describe.wants(view)}{length}{_place_in_line(view)}"


def _place_in_line(view: LeaseView) -> str:
    """The reader may be in another time zone than the coordinator, so this gives no time of day."""
    if not view["position"]:
        return ""
    start = f", and should start in about {whole_minutes(-describe.seconds_since(eta))}" if (eta := view["eta"]) else ""
    return f". It is number {view['position']} in line{start}"
