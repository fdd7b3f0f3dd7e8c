"""Reads options as Slurm's commands do. `gpu sbatch`, the `srun` shim and a job's own `srun` all use this.

`getopt` is not used, because before Python 3.14 it has no options whose value may be left out.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

SAME_AS = {"tasks-per-node": "ntasks-per-node", "cluster": "clusters", "usage": "help"}
MOST_NAMED = 8


class BadOption(Exception):
    """The text says what is wrong with an option, and how to mend it."""


class UnknownOption(BadOption):
    """The text is only the option, because each command has its own advice."""


class Option:
    """In `spec`, `name=` takes a value, and `name?` may have one attached to it. `x/name` has the short form -x."""

    def __init__(self, spec: str) -> None:
        self.letter, _, self.name = spec.rstrip("=?").rpartition("/")
        self.needs_value, self.takes_value = spec.endswith("="), spec.endswith(("=", "?"))


def by_name(specs: Iterable[str]) -> dict[str, Option]:
    return {option.name: option for option in map(Option, specs)}


def read(words: Sequence[str], known: Mapping[str, Option]) -> tuple[dict[str, str], list[str]]:
    """Return the options by long name, and the words from the first one that is no option.

    The options are in the order in which they were last given. One that was given without a value has "".
    """
    found: dict[str, str] = {}
    rest = list(words)
    while rest and rest[0].startswith("-") and rest[0] != "-":
        if (word := rest.pop(0)) == "--":
            break
        for option, value in [_long(word, known)] if word.startswith("--") else _short(word, known):
            if value is None and option.needs_value:
                if not rest:
                    raise BadOption(f"--{option.name} needs a value: write --{option.name}=VALUE")
                value = rest.pop(0)
            name = SAME_AS.get(option.name, option.name)
            found.pop(name, None)
            found[name] = value or ""
    return found, rest


def _long(word: str, known: Mapping[str, Option]) -> tuple[Option, str | None]:
    name, equals, value = word[2:].partition("=")
    matches = [name] if name in known else [each for each in known if each.startswith(name)]
    if not matches:
        raise UnknownOption(f"--{name}")
    if len(matches) > 1:
        raise BadOption(f"--{name} could be --{', --'.join(matches[:MOST_NAMED])}: write the whole name")
    option = known[matches[0]]
    if equals and not option.takes_value:
        raise BadOption(f"--{option.name} takes no value: leave out the = and what follows it")
    return option, value if equals else None


def _short(word: str, known: Mapping[str, Option]) -> Iterator[tuple[Option, str | None]]:
    by_letter = {option.letter: option for option in known.values()}
    for at, letter in enumerate(word[1:], start=2):
        if letter not in by_letter:
            raise UnknownOption(f"-{letter}")
        option = by_letter[letter]
        if option.takes_value:
            yield option, word[at:] or None
            return
        yield option, None
