"""The entry point: find the verb, run it, and turn what goes wrong into one line and an exit code."""

import contextlib
import gc
import io
import os
import sys

from gpucoord import __version__
from gpucoord.cli import verbs
from gpucoord.cli.output import json_result
from gpucoord.cli.output.terminal import say
from gpucoord.common.errors import BadRequest, GpuError, InternalError, Stopped

BROKEN_PIPE = 141


def main() -> int:
    words = sys.argv[1:]
    _reopen_closed_streams()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    code = _outcome(words)
    if code and _is_for_eval(words):
        print(f"sh -c 'exit {code}'", flush=True)  # `eval` of nothing would succeed, and the script would go on
    return code


def _is_for_eval(words: list[str]) -> bool:
    return words[:1] == ["reserve"] and "--export" in words and not os.isatty(1)


def _reopen_closed_streams() -> None:
    """Open /dev/null for closed streams. After `>&-`, the next file to be opened would become standard output."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115


def _outcome(words: list[str]) -> int:
    try:
        code = _dispatch(words)
        json_result.finish(None)
        sys.stdout.flush()
    except GpuError as error:
        return _fail(error, words)
    except KeyboardInterrupt as interrupt:
        from gpucoord.cli.interrupts import exit_code_for, pass_on_to_shell

        _print_as_json(Stopped(exit_code_for(interrupt)))
        return pass_on_to_shell(interrupt)
    except BrokenPipeError:
        _print_as_json(Stopped(BROKEN_PIPE))  # The broken pipe may be that of standard error.
        return BROKEN_PIPE
    except OSError as error:
        _drop_unwritten_output()
        return _fail(GpuError(f"{error.filename}: {error.strerror}" if error.filename else str(error)), words)
    except Exception as error:
        _print_as_json(InternalError(f"gpucoord has a fault ({error!r}): report it, with what is on standard error"))
        raise
    return code


def _fail(error: GpuError, words: list[str]) -> int:
    say(str(error))
    # If the line could not be read, nobody has looked at --json yet. A shell must never `eval` a message.
    if not json_result.is_wanted() and verbs.asks_for_json(words) and not _is_for_eval(words):
        json_result.begin()
    _print_as_json(error)
    return error.exit_code


def _print_as_json(error: GpuError) -> None:
    with contextlib.suppress(OSError):
        json_result.finish(error)
    _drop_unwritten_output()


def _drop_unwritten_output() -> None:
    """Discard output that cannot be written, so that Python does not report the error again at exit."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _dispatch(words: list[str]) -> int:
    match words:
        case ["--version" | "-V"]:
            print(f"gpu {__version__}")
            return 0
        case ["--help" | "-h" | "help"]:
            print(verbs.overview())
            return 0
        case ["help", verb]:
            words = [verb, "--help"]
        case [] | ["--json"]:
            words = ["status", *words]
        case ["--json", verb, *rest]:
            words = [verb, "--json", *rest]
    verb = verbs.ALIASES.get(words[0], words[0])
    if verb not in verbs.VERBS:
        guess = verbs.HABITS.get(verb) or verbs.near_match(verb, [*verbs.VERBS, *verbs.ALIASES])
        raise BadRequest(f"there is no command {verb!r}: " + (f"try `gpu {guess}`" if guess else "see `gpu --help`"))
    gc.disable()  # imports make no garbage, and looking for some takes a tenth of a command's time
    module, parser = verbs.load(verb)
    gc.freeze()
    gc.enable()
    args = parser.read(words[1:])
    if getattr(args, "json", False) and not _is_for_eval(words):
        json_result.begin()
    return int(module.run(args) or 0)
