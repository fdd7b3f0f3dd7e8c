"""Compiles a program for the loader in a child process, because a process never gives the compiler's memory back."""

import contextlib
import marshal
import os
from types import CodeType


def compile_in_child(sources: dict[str, str], flags: int) -> dict[str, CodeType]:
    """Return the code of each module. Return none if the child fails, so that the caller compiles them itself."""
    with contextlib.suppress(OSError, EOFError, ValueError):
        read_end, write_end = os.pipe()
        with open(read_end, "rb") as from_child:
            with open(write_end, "wb") as to_parent:
                pid = os.fork()
                if pid == 0:
                    try:
                        marshal.dump(
                            {name: compile(text, name, "exec", flags) for name, text in sources.items()}, to_parent
                        )
                        to_parent.flush()
                    finally:
                        os._exit(0)
            code = from_child.read()
        os.waitpid(pid, 0)
        compiled: dict[str, CodeType] = marshal.loads(code)
        return compiled
    return {}
