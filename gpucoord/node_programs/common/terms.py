"""Which of a ledger's coordinators this account obeys. Each take-over begins a term with a higher number.

A term is an empty file, standby/LEDGER.terms/NUMBER+ADDRESS, and the highest one counts. Files are only added, so two
coordinators that arrive together cannot undo each other.
"""

import contextlib
import os
import re

from gpucoord.node_programs.common import files, host
from gpucoord.node_programs.common.json_types import NodeNotes, Term


class Superseded(Exception):
    def __init__(self, later: Term) -> None:
        self.later = later


def rank(term: Term) -> tuple[int, str]:
    return term["number"], term["address"]


def folder() -> str:
    return os.path.join(host.state_dir(), "standby")


def newest(ledger: str) -> Term | None:
    try:
        names = [name.partition("+") for name in os.listdir(_folder_of(ledger))]
    except (FileNotFoundError, NotADirectoryError):
        return None
    found = [Term(ledger=ledger, number=int(number), address=by) for number, _, by in names if number.isdecimal()]
    return max(found, key=rank, default=None)


def check(term: Term) -> None:
    """Raise if a later coordinator has been here."""
    if (latest := newest(term["ledger"])) and rank(latest) > rank(term):
        raise Superseded(latest)


def accept(term: Term) -> None:
    if not re.fullmatch(r"[^/\0]{1,200}", term["address"]):
        raise ValueError("malformed address")
    check(term)
    if term["number"]:  # The first coordinator has no earlier one to keep out.
        with contextlib.suppress(OSError):  # If the disk is full, an earlier coordinator can start nothing either.
            files.make_private_dir(folder())
            files.make_private_dir(_folder_of(term["ledger"]))
            name = f"{term['number']:d}+{term['address']}"
            files.write(os.path.join(_folder_of(term["ledger"]), name), "", replace=False, durable=True)


def _folder_of(ledger: str) -> str:
    if not re.fullmatch(r"\w{1,64}", ledger):
        raise ValueError("malformed ledger id")
    return os.path.join(folder(), f"{ledger}.terms")


def notes_of_other_machines() -> dict[str, NodeNotes]:
    """Return, by their paths, the notes that this account's coordinators on other machines have left here."""
    found = {}
    for name in files.names_in(folder()):
        with contextlib.suppress(OSError, ValueError):
            notes = files.read_json(path := os.path.join(folder(), name)) if name.endswith(".notes") else None
            if notes and notes["coordinator"]:
                found[path] = notes
    return found
