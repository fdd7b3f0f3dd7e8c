"""Turning a period's usage into the report's rows, its advice on job sizes, and its verdict on outgrowing gpucoord."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace

from gpucoord.api.reports import Outgrowing, ReportRow, SizeTip, Summary, Totals
from gpucoord.common.strings import count, names_of
from gpucoord.common.units import DAY, HOUR, MINUTE, format_size
from gpucoord.model.settings import Prices, Settings
from gpucoord.model.use.usage import (
    NO_GROUP,
    NO_PROJECT,
    NOBODY,
    UNKNOWN,
    Figures,
    Footprint,
    GaveUp,
    JobShape,
    PeriodUsage,
    UsageKey,
)
from gpucoord.resources.gpu_types import MIG, is_of_type

GROUPINGS = ("user", "group", "project", "node", "model")
OF_PEOPLE = GROUPINGS[:3]  # Every report has the rows of these.
JOULES_IN_KWH = 3.6e6
LEAST_EVIDENCE_S, HEADROOM, MOST_TIPS = 10 * MINUTE, 1.25, 5
MANY_GPUS, MANY_PEOPLE, OFTEN_CONTENDED, TRESPASSES_A_WEEK = 16, 8, 0.25, 3
WEEK_S = 7 * DAY
NEARLY_ALL = 0.99  # A period with this part on record counts as fully recorded.


def summarize(usage: PeriodUsage, by: str, settings: Settings, gpus: int) -> Summary:
    """`gpus` is how many GPUs the cluster has now."""
    by_key = {key: within_held(figures) for key, figures in usage.by_key.items()}
    prices = settings.prices
    tables = {each: _rows(by_key, usage.gave_up, each, settings) for each in (*OF_PEOPLE, by)}
    people = {key.owner for key, each in by_key.items() if each.held or each.unleased} - {UNKNOWN}
    return {
        "by": by,
        "currency": prices.currency,
        "rows": tables[by],
        "total": _totals(by_key, by_key, list(usage.gave_up.values()), prices),
        "available_h": hours(sum(each.seen for each in by_key.values())),
        "contended_h": hours(usage.contended_s),
        "trespasses": usage.trespasses,
        "right_sizing": _tips(usage.footprints),
        "outgrowing": _outgrowing(usage, gpus, len(people)),
        "rows_by": {each: tables[each] for each in OF_PEOPLE},
        "unpriced_h": hours(_unpriced_s(by_key, by_key, prices)),
    }


def _rows(
    by_key: dict[UsageKey, Figures], gave_up: dict[UsageKey, GaveUp], by: str, settings: Settings
) -> list[ReportRow]:
    keys: dict[str, list[UsageKey]] = defaultdict(list)
    for key in by_key:
        for name in _row_names(key, by, settings):
            keys[name].append(key)
    waits: dict[str, list[GaveUp]] = defaultdict(list)
    if by in OF_PEOPLE:  # A request that never started has no node and no model.
        for key, requests in gave_up.items():
            for name in _row_names(key, by, settings):
                waits[name].append(requests)
    rows = [ReportRow(name=it, **_totals(keys[it], by_key, waits[it], settings.prices)) for it in {*keys, *waits}]
    return sorted(rows, key=lambda row: (-row["held_h"] - row["unleased_h"], row["name"]))


def _row_names(key: UsageKey, by: str, settings: Settings) -> list[str]:
    """Return the rows that these figures count in. A person in two groups counts in both."""
    if by in ("node", "model"):
        return [getattr(key, by) or UNKNOWN]
    if key.owner == NOBODY:  # An empty GPU counts only in the total.
        return []
    if by != "group":
        return [key.owner if by == "user" else key.project or NO_PROJECT]
    names = set(names_of(key.owner))
    return [name for name, group in settings.quotas.groups.items() if names & set(group.members)] or [NO_GROUP]


def within_held(figures: Figures) -> Figures:
    """Scale active and idle time down to the held time, which is exact. Samples can exceed it for short jobs."""
    sampled = figures.active + figures.idle
    scale = figures.held / sampled if sampled > figures.held else 1
    return replace(figures, active=figures.active * scale, idle=figures.idle * scale)


def _totals(
    some: Collection[UsageKey], by_key: dict[UsageKey, Figures], gave_up: list[GaveUp], prices: Prices
) -> Totals:
    total, cost = Figures(), 0.0
    for key in some:
        figures = by_key[key]
        total.add(figures)
        cost += (figures.held + figures.unleased) / HOUR * (_price(key.model, prices) or 0)
        cost += figures.joules / JOULES_IN_KWH * (prices.kwh or 0)
    # Work for which no price applies has an unknown cost, and is not free.
    has_prices = prices.gpu_hour and not _unpriced_s(some, by_key, prices)
    is_cost_known = cost or has_prices or ((prices.gpu_hour or prices.kwh) and not total.held + total.unleased)
    return {
        "held_h": hours(total.held),
        "active_h": hours(total.active),
        "idle_h": hours(total.idle),
        "unknown_h": hours(max(0, total.held - total.active - total.idle)),
        "unleased_h": hours(total.unleased),
        "starts": round(total.starts),
        "mean_wait_h": hours(total.waited / total.starts) if total.starts else None,
        "max_wait_h": hours(total.longest_wait) if total.starts else None,
        "energy_kwh": round(total.joules / JOULES_IN_KWH, 6) if total.joules else None,
        "cost": round(cost, 4) if is_cost_known else None,
        "gave_up": sum(each.requests for each in gave_up),
        "max_gave_up_wait_h": hours(max(each.longest_s for each in gave_up)) if gave_up else None,
    }


def _price(model: str, prices: Prices) -> float | None:
    """Return the price of a GPU-hour. A MIG instance counts as a part of its GPU, so it has that GPU's price."""
    whole = model.partition(MIG)[0]
    found = (price for name, price in prices.gpu_hour.items() if name != "other" and is_of_type(whole, name))
    return next(found, prices.gpu_hour.get("other"))


def _unpriced_s(some: Collection[UsageKey], by_key: dict[UsageKey, Figures], prices: Prices) -> float:
    """Return the GPU-seconds on the models that `gpu_hour` leaves out."""
    unpriced = (by_key[key] for key in some if prices.gpu_hour and _price(key.model, prices) is None)
    return sum(each.held + each.unleased for each in unpriced)


def hours(seconds: float) -> float:
    return round(seconds / HOUR, 6)


def _tips(footprints: dict[JobShape, Footprint]) -> list[SizeTip]:
    tips: list[SizeTip] = [
        {"user": work.owner, "name": work.name, "advice": advice, "could_save_h": hours(saved * seen.seconds)}
        for work, seen in footprints.items()
        if seen.seconds >= LEAST_EVIDENCE_S
        for advice, saved in _advice(work, seen)
    ]
    return sorted(tips, key=lambda tip: -tip["could_save_h"])[:MOST_TIPS]


def _advice(work: JobShape, seen: Footprint) -> Iterator[tuple[str, float]]:
    """Yield the advice for a job that could be smaller, with the number of GPUs that this would free."""
    has, enough = work.share_mib or work.total_mib, math.ceil(seen.peak_mib * HEADROOM / 1024) * 1024
    if not seen.gpus_used:
        yield f"held {count(work.gpus, 'GPU')}, used none", work.gpus * has / work.total_mib
    elif seen.gpus_used < work.gpus:
        yield f"held {work.gpus}, used {seen.gpus_used}: try -g {seen.gpus_used}", work.gpus - seen.gpus_used
    elif work.gpus == 1 and 0 < enough <= has / 2:
        peak = f"{math.ceil(seen.peak_mib / 1024)} of {has / 1024:.0f} GiB"
        yield f"peaked at {peak}: try --share {format_size(enough)}", (has - enough) / work.total_mib


def _outgrowing(usage: PeriodUsage, gpus: int, people: int) -> Outgrowing:
    seconds = usage.covered_s
    contended, trespasses = usage.contended_s / max(seconds, 1), usage.trespasses / max(1, seconds / WEEK_S)
    size = f"{count(gpus, 'GPU')} and {count(people, 'user')}"
    rule = f"the usual rule of thumb for a scheduler, {MANY_GPUS} GPUs or {MANY_PEOPLE} users"
    is_large = gpus >= MANY_GPUS or people >= MANY_PEOPLE
    if seconds < NEARLY_ALL * WEEK_S:
        verdict, text = "too_soon", "Less than a week is too little to tell whether you have outgrown gpucoord."
    elif trespasses >= TRESPASSES_A_WEEK:
        verdict = "scheduler"
        text = f"With {trespasses:.0f} trespasses a week, cooperation is failing."
        text += " Slurm can enforce what gpucoord only shows: see `gpu slurm-config`."
    elif contended >= OFTEN_CONTENDED:
        verdict = "more_gpus"
        text = f"GPUs were short {contended:.0%} of the time."
        text += " Another scheduler adds none: cut idle time, or add a node."
        text += " At your size, Slurm's finer policies may be worth their upkeep too." if is_large else ""
    else:
        verdict, text = "enough", "Coordination by SSH is enough: contention and trespass are rare."
    return {
        "verdict": verdict,
        "text": [
            text,
            f"{size} is {'past' if is_large else 'below'} {rule}; size alone is a weak sign.",
            "If you need hard isolation between people, only a scheduler with root can give that.",
        ],
        "gpus": gpus,
        "users": people,
        "contended": round(contended, 4),
        "trespasses_a_week": round(trespasses, 2),
    }


def digest(summary: Summary) -> str:
    total = summary["total"]
    holders = sorted((row for row in summary["rows"] if row["held_h"]), key=lambda row: -row["held_h"])
    most = ", ".join(f"{row['name']} {row['held_h']:.0f}" for row in holders[:3])
    text = f"Last week: {total['held_h']:.0f} GPU-hours held" + (f" ({most})" if most else "")
    text += f", {total['idle_h']:.0f} of them idle, and {total['unleased_h']:.0f} used with no lease"
    text += f". GPUs were short for {summary['contended_h']:.0f} hours"
    return text + "".join(f". {tip['user']}'s {tip['name']} {tip['advice']}" for tip in summary["right_sizing"][:1])
