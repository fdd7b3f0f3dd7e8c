"""Print a script that makes Tab complete commands, flags, lease ids and nodes.

Examples:
  eval "$(gpu completion bash)"     # in ~/.bashrc
  eval "$(gpu completion zsh)"      # in ~/.zshrc, after compinit
  gpu completion fish | source      # in ~/.config/fish/config.fish
"""

import argparse
import re

from gpucoord.api import operations as ops
from gpucoord.cli import verbs
from gpucoord.client.connect import reach
from gpucoord.common.errors import GpuError

# Each script asks `gpu completion SHELL --after WORDS`, and falls back on file names.
SCRIPTS = {
    "bash": """\
_gpu() {
    COMPREPLY=($(compgen -W "$(gpu completion bash --after "${COMP_WORDS[*]:0:COMP_CWORD} ")" -- "$2"))
}
complete -o default -F _gpu gpu""",
    "zsh": """\
_gpu() {
    compadd -- $(gpu completion zsh --after "${words[1,CURRENT-1]} ") || _files
}
compdef _gpu gpu""",
    "fish": "complete -c gpu -a '(gpu completion fish --after (string join \" \" -- (commandline -opc)))'",
}
TAKE_IDS = ("release", "extend", "show", "attach", "exec", "logs", "wait", "fetch", "retry")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=SCRIPTS, help="Name your shell.")
    parser.add_argument("--after", help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> None:
    print(SCRIPTS[args.shell] if args.after is None else "\n".join(_candidates(args.after.split()[1:])))


def _candidates(typed: list[str]) -> list[str]:
    if not typed:
        return [*verbs.VERBS, *verbs.ALIASES]
    verb = verbs.ALIASES.get(typed[0], typed[0])
    if verb not in verbs.VERBS or "--" in typed:
        return []
    actions = [action for action in verbs.load(verb)[1]._actions if action.help != argparse.SUPPRESS]
    if typed[-1] == "--on" or (verb == "node" and typed[1:] in (["remove"], ["drain"], ["resume"])):
        return _live(nodes=True)
    if any(typed[-1] in action.option_strings and action.nargs != 0 for action in actions):
        return []
    choices = [str(choice) for action in actions for choice in action.choices or ()] if len(typed) == 1 else []
    flags = [flag for action in actions for flag in action.option_strings if flag.startswith("--")]
    return [*choices, *(_live(nodes=False) if verb in TAKE_IDS else []), *flags]


def _live(nodes: bool) -> list[str]:
    """Return the nodes' names, or else the leases' ids. Pressing Tab never starts a coordinator."""
    try:
        with reach() as backend:
            status = backend.call(ops.GetStatus(), 2)
    except GpuError:
        return []
    words = [node["name"] for node in status["nodes"]] if nodes else [lease["id"] for lease in status["leases"]]
    return [word for word in words if re.fullmatch(r"[\w.-]+", word)]  # bash expands what it is given
