"""What people are told when the coordinator has started from a backup or a copy."""

from collections.abc import Iterable, Iterator, Sequence

from gpucoord.common.strings import commas, count
from gpucoord.common.units import iso
from gpucoord.model.custody import LostJob
from gpucoord.model.lease import Lease, State
from gpucoord.model.messages import Event, Message
from gpucoord.notifications.rules.sweep_summaries import some_leases
from gpucoord.text.describe import local_time
from gpucoord.text.losses import may_be_lost

MOST_TIMES = 5


def of_restore(
    address: str, since: float, accounts: Iterable[str], leases: Sequence[Lease], now: float
) -> Iterator[Message]:
    """Yield one message for the hooks, and one for each person, which names what they have waiting."""
    text = f"The coordinator {address} has started from a copy of its ledger. {may_be_lost(since)}"
    everybody = tuple(dict.fromkeys([*accounts, *(lease.owner for lease in leases)]))
    yield Message(Event.RESTORED, now, everybody, text, "gpu status", is_kept=False)
    for owner in everybody:
        waiting = [
            each.label for each in leases if each.owner == owner and each.state is State.QUEUED and not each.sweep
        ]
        aside = f"The copy has {some_leases(waiting)} of yours waiting: release what you no longer want."
        yield Message(
            Event.RESTORED, now, (owner,), text, "gpu status", aside=aside if waiting else None, is_posted=False
        )


def of_lost_jobs(jobs: Sequence[LostJob], now: float) -> Iterator[Message]:
    for owner in dict.fromkeys(job.owner for job in jobs):
        times = sorted(job.submitted_at for job in jobs if job.owner == owner)
        when = commas(local_time(iso(each)) for each in times[:MOST_TIMES]) + " and later" * (len(times) > MOST_TIMES)
        lacks = f"After a restore or a take-over, the ledger lacks {count(len(times), 'request')}"
        text, own_text = (f"{lacks} that {name} submitted ({when})" for name in (owner, "you"))
        aside = "Submit again what has not run."
        yield Message(Event.RESTORED, now, (owner,), text, "gpu status", aside=aside, own_texts={owner: own_text})
