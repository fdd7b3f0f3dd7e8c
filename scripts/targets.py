"""Printing measurements beside their targets."""


def report(rows):
    """Each row is a label, what was measured and the most that it may be. Returns whether any was missed."""
    width = max(len(label) for label, _, _ in rows) + 2
    print(f"{'':{width}}{'measured':>9}{'target':>8}{'ratio':>7}")
    for label, measured, target in rows:
        verdict = "met" if measured <= target else "MISSED"
        print(f"{label:{width}}{measured:9.3f}{target:8.4g}{measured / target:7.2f}  {verdict}")
    print(flush=True)
    return any(measured > target for _, measured, target in rows)
