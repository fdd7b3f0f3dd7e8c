"""A job's default name, which is the script, module or program that its command really runs.

Teammates see the name. So a word becomes the name only if its place in the command shows that it is what runs. Where
that is in doubt, the name is that of the interpreter or launcher.
"""

import binascii
import os
import re
from collections.abc import Iterator, Sequence

LONGEST = 64
DEEPEST = 20  # how many launchers are followed, each starting the next
PLAIN_NAME = r"[\w{][\w.+{}-]*"
SCRIPT = r"[^=]*\w\}?\.(py|sh|bash|R|r|jl|js|lua|pl|rb|ipynb)"
ASSIGNMENT = r"(?s)[A-Za-z_]\w*=.*"


class Launcher:
    """How to read the arguments of a program that runs something else. Each list of options has spaces between them."""

    def __init__(
        self,
        runs: str,  # its operand is a "command", a "script", or a "python script" that must end in .py
        *,
        after: str = "",  # the subcommands that run something, such as the `run` of `uv run`
        switches: str = "",  # the options that take no value
        valued: str = "",  # the options that take one
        module: str = "",  # the options that make the operand a module
        inline: str = "",  # the options that give the program as text, or on standard input
        skips: int = 0,  # how many operands come before the one that runs
    ) -> None:
        self.runs, self.after, self.skips = runs, after.split(), skips
        self.switches, self.valued = switches.split(), valued.split()
        self.module, self.inline = module.split(), inline.split()


SHELL = Launcher(
    "script",
    switches="-a -e -f -i -l -u -v -x -E --login --norc --noprofile --posix",
    valued="-o -O --rcfile --init-file",
    inline="-c -s",
)
PYTHON = Launcher(
    "script", switches="-b -d -i -q -s -u -v -x -B -E -I -O -P -S", valued="-W -X", module="-m", inline="-c"
)
DISTRIBUTED = Launcher(
    "python script",
    after="launch",
    switches="--standalone --no-python --use-env --multi-gpu --cpu --use-deepspeed --use-fsdp --debug --no-local-rank",
    valued="--nproc-per-node --nnodes --config-file --mixed-precision --rdzv-backend --rdzv-endpoint --rdzv-id",
    module="-m --module",
)
LAUNCHERS = {
    "sh bash dash ksh zsh fish csh tcsh": SHELL,
    "python ipython pypy": PYTHON,
    "torchrun accelerate deepspeed": DISTRIBUTED,
    "torch.distributed.run torch.distributed.launch accelerate.commands.launch": DISTRIBUTED,
    "pdb cProfile": Launcher("script", valued="-c -o -s", module="-m"),
    "Rscript": Launcher("script", switches="--vanilla --verbose --no-save --no-restore --no-init-file", inline="-e"),
    "julia": Launcher("script", switches="--project -i -q", valued="-t --threads -p --procs -J", inline="-e -E"),
    "node perl ruby lua": Launcher("script", switches="-w", inline="-e -E -p --eval"),
    "streamlit marimo": Launcher("python script", after="run edit"),
    "uv poetry pdm pipenv pixi hatch": Launcher(
        "command",
        after="run",
        switches="-q -v --quiet --frozen --locked --no-sync --no-project --no-dev --isolated --active --offline "
        "--all-extras --script",
        valued="-p -e -w --python --with --with-requirements --extra --group --project --directory --package "
        "--env-file --environment --manifest-path",
        module="-m --module",
    ),
    "conda mamba micromamba": Launcher(
        "command", after="run", switches="--no-capture-output --live-stream", valued="-n -p --name --prefix --cwd"
    ),
    "env": Launcher("command", switches="-i --ignore-environment", valued="-u -C --unset --chdir", inline="-S"),
    "exec nohup setsid time nice stdbuf": Launcher("command", switches="-p -v -w", valued="-a -n -f -i -o -e"),
    "timeout": Launcher("command", switches="--foreground --preserve-status", valued="-k -s --signal", skips=1),
    "taskset": Launcher("command", switches="-c --cpu-list", skips=1),
    "mpirun mpiexec horovodrun": Launcher(
        "command", switches="--oversubscribe --allow-run-as-root", valued="-n -np -x -H --bind-to --map-by"
    ),
}

# In a shell's text, these commands only prepare or report on the work.
CHORES = """
cd pushd popd source . export unset set ulimit umask trap eval module ml conda mamba micromamba pip pip3 uv git mkdir cp
mv rm ln rsync tar touch cat tee echo printf date env hostname nvidia-smi sleep wait test [ : true false
exit for done fi }
"""
BEFORE_A_COMMAND = ("if", "then", "else", "elif", "while", "until", "do", "!", "{")
_SUBSTITUTION = r"\$\([^()]*\)|\$\{[^{}]*\}|`[^`]*`|\\."
_WORD = rf"""(?:{_SUBSTITUTION}|'[^']*'|"(?:{_SUBSTITUTION}|[^"\\])*+"|(?!\$')[^\s;&|()<>'"`\\])++"""
SHELL_TOKEN = rf"(?s)(?:[ \t]|\\\n)*+(?:#[^\n]*|(?:\d*[<>][>&]?|&>>?) *{_WORD}|(?P<end>[;&|\n()])|(?P<word>{_WORD}))"


def default_name(command: Sequence[str]) -> str | None:
    name = _what_runs(command, 0)[0]
    return name and name[:LONGEST]


def fingerprint(command: Sequence[str]) -> int:
    """Return a checksum that tells apart `bash -c` or `python -c` jobs of one name. It is too short to reveal them."""
    text = _what_runs(command, 0)[1]
    return binascii.crc_hqx(os.fsencode(re.sub(r"[0-9][0-9.e+-]*", "", text)), 0)


def _what_runs(words: Sequence[str], depth: int) -> tuple[str | None, str]:
    """Return the name, and the text that tells the job apart from others of that name."""
    start = next((at for at, word in enumerate(words) if not re.fullmatch(ASSIGNMENT, word)), len(words))
    if start == len(words) or not (program := _plain(words[start])):
        return None, ""
    arguments = words[start + 1 :]
    if depth > DEEPEST or re.fullmatch(SCRIPT, program):
        return program, ""
    launcher = _launcher(program)
    kind, rest = _operand(launcher, arguments) if launcher else ("", arguments)
    name, text = None, ""
    if kind == "inline" and rest:
        name, text = _in_shell_text(rest[0], depth + 1) if launcher is SHELL else (None, rest[0])
    elif kind == "command" or (kind == "module" and _launcher(rest[0])):
        name, text = _what_runs(rest, depth + 1)
    elif kind == "module":
        name = rest[0] if re.fullmatch(r"[\w.{}-]+", rest[0]) else None
    elif kind == "script":
        name = _plain(rest[0])
    elif not launcher or launcher.runs == "command":
        name = _python_script_among(arguments)
    return name or program, text


def _plain(path: str) -> str | None:
    """Return the file's name, unless it may be something else, such as a URL, a variable or a line of code."""
    name = os.path.basename(path)
    return name if re.fullmatch(PLAIN_NAME, name) and not re.search(r"://|\s-|\n", path) else None


def _launcher(program: str) -> Launcher | None:
    if program.startswith(("python", "ipython", "pypy")):
        program = program.removesuffix("t").rstrip("0123456789.")  # The t is that of a build without the GIL.
    return next((launcher for names, launcher in LAUNCHERS.items() if program in names.split()), None)


def _operand(launcher: Launcher, arguments: Sequence[str]) -> tuple[str, Sequence[str]]:
    """Return what the launcher runs, which is a "command", "script", "module" or "inline", and the words from there on.

    The kind is "" if that cannot be told.
    """
    words, kind, skips = list(arguments), launcher.runs, launcher.skips
    needs_subcommand = bool(launcher.after) and launcher is not DISTRIBUTED
    if words and words[0] in launcher.after:
        words, needs_subcommand = words[1:], False
    while words and not needs_subcommand:
        word = words.pop(0)
        if word == "--":
            continue
        if not word.startswith("-"):
            if (skips := skips - 1) >= 0:
                continue
            if kind == "python script":
                kind = "script" if re.fullmatch(SCRIPT, word) else ""
            return kind, [word, *words]
        option, value = _split_option(launcher, word)
        if option in launcher.inline:
            is_on_input = launcher is SHELL and "s" in word
            return "inline", [] if is_on_input else [value] if value else words[:1]
        if option in launcher.module:
            kind, words = "module", [value, *words] if value else words
        elif value or option in launcher.switches:
            continue
        elif option in launcher.valued or (words and re.fullmatch(r"[0-9][0-9:,.]*", words[0])):
            del words[:1]
        elif option == "-" or not words:
            break
        elif not words[0].startswith("-"):
            # This option is unknown, so the next word may be its value, or it may be what runs.
            if kind != "python script":
                break
            if not re.fullmatch(SCRIPT, words[0]):
                del words[0]
    return "", []


def _split_option(launcher: Launcher, word: str) -> tuple[str, str]:
    """Return the option and the value that is joined to it. Of several letters, the one that is no switch counts."""
    if word.startswith("--"):
        option, equals, value = word.partition("=")
        return option.replace("_", "-"), equals and (value or " ")
    if word in launcher.valued:
        return word, ""
    letters = word[1:]
    if launcher is SHELL and "c" in letters:  # The shell's text is always a word of its own, as in `bash -cx TEXT`.
        return "-c", ""
    while len(letters) > 1 and f"-{letters[0]}" in launcher.switches:
        letters = letters[1:]
    option = f"-{letters[:1]}"
    takes_value = option in (*launcher.valued, *launcher.module, *launcher.inline) or letters[1:].isdigit()
    return (option, letters[1:]) if takes_value or len(letters) < 2 else (word, "")


def _python_script_among(words: Sequence[str]) -> str | None:
    """Find `python SCRIPT.py` behind a program whose options we do not know, such as `docker run` or `nsys`."""
    for at, word in enumerate(words):
        if re.search("python|torchrun", word) and (launcher := _launcher(os.path.basename(word))):
            kind, rest = _operand(launcher, words[at + 1 :])
            return _plain(rest[0]) if kind == "script" and re.fullmatch(SCRIPT, rest[0]) else None
    return None


def _in_shell_text(text: str, depth: int) -> tuple[str | None, str]:
    """Name the text after its first script or module, or else after its first program that is not a chore."""
    found = [(words[0], *_what_runs(words, depth)) for words in _shell_commands(text)]
    work = [(first, name) for first, name, _ in found if name and name not in CHORES.split()]
    own = [name for first, name in work if (name != first and not _launcher(name)) or re.fullmatch(SCRIPT, name)]
    summary = " ".join(f"{name} {inner}" for _, name, inner in found)
    return next(iter([*own, *(name for _, name in work)]), None), summary


def _shell_commands(text: str) -> Iterator[list[str]]:
    """Yield the words of each command. Stop at any syntax that could make an argument look like a command."""
    token, at, words = re.compile(SHELL_TOKEN), 0, list[str]()
    while match := token.match(text, at):
        at, end, word = match.end(), match["end"], match["word"]
        if word in ("case", "[[") or (end == "(" and (words or text.startswith("(", at))):
            break
        if end and words:
            yield words
            words = []
        elif word and (words or not (word in BEFORE_A_COMMAND or re.fullmatch(ASSIGNMENT, word))):
            words.append(re.sub(r"""['"]""", "", word))
        elif word and text.startswith("(", at):  # The words of an array, as in A=(x y), are no command.
            break
    if words:
        yield words
