"""The figures that follow from a report, and how they are written. The text and the page share them, and so agree."""

from gpucoord.api.reports import Summary, TimelineStep, Totals

MOST_UNMEASURED = 0.05  # of the available hours


def used_h(figures: Totals | TimelineStep) -> float:
    return figures["held_h"] + figures["unleased_h"]


def busy_of_held(figures: Totals) -> float | None:
    """Return which part of the measured held hours was busy. It is unknown unless most of them were measured."""
    measured = figures["active_h"] + figures["idle_h"]
    return figures["active_h"] / measured if measured > figures["unknown_h"] else None


def busy_of_available(report: Summary) -> float | None:
    total = report["total"]
    if not report["available_h"] or (total["held_h"] and busy_of_held(total) is None):
        return None
    return min(1, total["active_h"] / report["available_h"])


def used_of_available(report: Summary) -> float | None:
    """Held hours also count while a node cannot be read, and available hours do not. Many of them spoil the ratio."""
    total = report["total"]
    if not report["available_h"] or total["unknown_h"] > MOST_UNMEASURED * report["available_h"]:
        return None
    return min(1, used_h(total) / report["available_h"])


def number(value: float) -> str:
    if 0 < value < 0.005:
        return "<0.01"
    return f"{value:,.0f}" if value >= 99.95 or not value else f"{value:.1f}" if value >= 0.995 else f"{value:.2f}"


def percent(part: float) -> str:
    return "<1%" if 0 < part <= 0.005 else f"{part:.0%}"
