"""The verbs, in the order and the groups of `gpu --help`. Only the one in use is imported."""

import argparse
import importlib
from types import ModuleType

from gpucoord.common.errors import BadRequest
from gpucoord.common.strings import nearest

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

GROUPS = {
    "Start with these four": {
        "run": "Run a command on GPUs of its own.",
        "reserve": "Take GPUs, and open a shell that can use them.",
        "status": "Show every GPU, who holds it, and who waits.",
        "release": "Give GPUs back, or withdraw a request that waits.",
    },
    "Follow your work": {
        "top": "Watch the cluster live, and act on it with keys.",
        "show": "Show one lease, and why it waits.",
        "logs": "Print a lease's output.",
        "attach": "Enter a lease's tmux session.",
        "exec": "Run a command inside a lease that you hold.",
        "extend": "Give a lease more time.",
        "wait": "Wait until leases have ended.",
        "fetch": "Bring back a job's results from a node.",
        "retry": "Run a job again, with the same flags or new ones.",
        "notify": "Get your messages on your phone, in a chat or by e-mail.",
    },
    "Bring your Slurm scripts": {
        "sbatch": "Submit a script that has #SBATCH lines.",
        "shims": "Write sbatch, squeue and the rest, for submitit or Dask.",
    },
    "Look back": {
        "history": "List the leases that have ended.",
        "report": "Show who used the GPUs, and how much time was wasted.",
        "clean": "Remove your old logs from the nodes.",
    },
    "When GPUs are short": {
        "boost": "Put somebody first in the queue until a deadline.",
        "simulate": "Find out how long jobs would wait with more nodes.",
    },
    "Set up": {
        "init": "Check machines, write the config and start the coordinator.",
        "join": "Set up your access to a team's nodes.",
        "leave": "Undo `gpu join`, or take somebody out of the team.",
        "team": "List the members, or let one back in.",
        "node": "Add, remove, drain or resume a node.",
        "serve": "Start or stop the coordinator.",
        "doctor": "Find what is wrong, and say how to fix it.",
        "backup": "Back up the coordinator, or restore a backup.",
        "completion": "Print a completion script for your shell.",
        "ssh-config": "Make `ssh gpu-12` and editors land inside lease 12.",
        "slurm-config": "Write a Slurm config for these nodes and quotas.",
        "demo": "Try gpucoord on simulated GPUs.",
    },
}
VERBS = {verb: summary for group in GROUPS.values() for verb, summary in group.items()}
ALIASES = {"cancel": "release"}
HABITS = {"ls": "status", "list": "status", "ps": "status", "queue": "status", "kill": "release", "stop": "release"}
HABITS |= {"submit": "run", "info": "show", "members": "team", "users": "team"}
FLAG_HABITS = {"--node": "--on", "--memory": "--mem for RAM, or --min-mem for GPU memory"}
HELP_COLUMNS = 80
NEAR = 0.75  # how alike two words must be: one wrong letter in four


def near_match(typed: str, known: list[str]) -> str | None:
    """Return the verb or flag that the user probably meant, or None if no known one is near."""
    word, names = typed.lstrip("-").lower(), {each.lstrip("-"): each for each in known}
    if len(word) < 2:
        return None
    # People seldom mistype the first letter. Somebody who types --cpus does not mean --gpus.
    alike = [name for name in names if name[0] == word[0]]
    guesses = [
        *(name for name in alike if sorted(name) == sorted(word)),
        nearest(word, alike, NEAR),
        *(name for name in names if len(word) > 2 and any(part.startswith(word) for part in name.split("-"))),
    ]
    return next((names[guess] for guess in guesses if guess), None)


class Parser(argparse.ArgumentParser):
    def read(self, words: list[str]) -> argparse.Namespace:
        args, unknown = self.parse_known_args(words)
        if unknown:
            self.error(f"unrecognized arguments: {' '.join(unknown)}{self._hint(unknown[0].partition('=')[0])}")
        return args

    def error(self, message: str) -> "NoReturn":
        raise BadRequest(f"{message}. See `{self.prog} --help`")

    def _hint(self, flag: str) -> str:
        if not flag.startswith("--"):
            return ""
        for verb in ("run", "reserve") if self.prog in ("gpu run", "gpu reserve", "gpu retry") else ():
            if flag in load(verb)[1]._option_string_actions:
                return f"; it goes with `gpu {verb}`"
        if FLAG_HABITS.get(flag, "").partition(" ")[0] in self._option_string_actions:
            return f"; try {FLAG_HABITS[flag]}"
        guess = near_match(flag, list(self._option_string_actions))
        return f"; the nearest flag is {guess}" if guess else ""


def load(verb: str) -> tuple[ModuleType, Parser]:
    module = importlib.import_module(f"gpucoord.cli.commands.{verb.replace('-', '_')}")
    description, _, examples = (module.__doc__ or "").partition("\nExamples:")
    parser = Parser(
        prog=f"gpu {verb}",
        description=description,
        epilog=examples and "examples:" + examples,
        # With a fixed width, argparse does not import the slow module that measures the terminal.
        formatter_class=lambda prog: argparse.RawDescriptionHelpFormatter(prog, width=HELP_COLUMNS),
        allow_abbrev=False,  # otherwise each new flag could break somebody's abbreviation
        add_help=False,
    )
    parser.add_argument("-h", "--help", action="help", help="Show this help.")
    module.configure(parser)
    return module, parser


def asks_for_json(words: list[str]) -> bool:
    """Return whether --json is among our own flags in a line that may be wrong. The user's command may have one too."""
    ours = words[: words.index("--")] if "--" in words else words
    if "--json" not in ours:
        return False
    if ours[0] not in VERBS:
        return True
    parser, is_value = load(ours[0])[1], False
    if all(action.nargs != argparse.REMAINDER for action in parser._actions):
        return True
    for word in ours[1 : ours.index("--json")]:
        if word.startswith("-"):
            action = parser._option_string_actions.get(word)
            is_value = action.nargs != 0 if action else word.startswith("--") and "=" not in word
        elif is_value or not word.strip("#0123456789._"):  # A number here is a lease's id, or a stray value.
            is_value = False
        else:
            return False  # The user's command has begun.
    return True


def overview() -> str:
    lines = ["usage: gpu [COMMAND] [OPTIONS]", "", "Share GPU machines over ssh and tmux, without collisions."]
    for title, group in GROUPS.items():
        lines += ["", f"{title}:", *(f"  {verb:<14}{summary}" for verb, summary in group.items())]
    lines += ["", "Examples:", "  gpu run -g 2 -- python train.py", "  gpu reserve -t 2h", ""]
    lines += ["A lease is your hold on some GPUs. `gpu` alone is the same as `gpu status`."]
    return "\n".join([*lines, "`gpu COMMAND --help` explains a command, and `gpu --version` prints the version."])
