"""Where `gpu` and `python -m gpucoord` begin."""

import os
import sys


def main() -> int:
    _leave_pythonpath_to_jobs()
    from gpucoord.cli.main import main as run_command

    code = run_command()
    # Freeing every object takes a tenth of a short command's time. It is skipped unless a library has work to finish.
    # The command has flushed its output.
    if "atexit" not in sys.modules:
        os._exit(code)
    return code


def _leave_pythonpath_to_jobs() -> None:
    """Take $PYTHONPATH off our own path, unless gpucoord was found through it. It may be meant for another Python."""
    if not os.environ.get("PYTHONPATH"):
        return
    given = set(map(os.path.abspath, os.environ["PYTHONPATH"].split(":")))
    version = f"python{sys.version_info.major}.{sys.version_info.minor}"
    ours = tuple(os.path.join(prefix, sys.platlibdir, version) for prefix in (sys.prefix, sys.base_prefix))
    theirs = [entry for entry in sys.path if entry in given and not entry.startswith(ours)]
    is_needed = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) in theirs
    sys.path[:] = [entry for entry in sys.path if entry not in theirs] + (theirs if is_needed else [])


if __name__ == "__main__":
    sys.exit(main())
