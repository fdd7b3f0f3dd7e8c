"""The Python of lab nodes. It is a real Python that is handed each module of a node program already compiled.

Every test has new nodes, and compiling the programs on each of them took a quarter of a test's CPU time.
A module whose source differs from the one that was compiled, such as the last release's, is compiled as usual.
Most programs also start as a fork of `node_server.py`.
"""

import contextlib
import json
import os
import shutil
import subprocess
import tempfile
from importlib.util import find_spec
from pathlib import Path

from gpucoord.node_programs import bundle
from gpucoord.node_programs.common.host import BARE_PYTHON
from tests.support.waiting import eventually
from tests.support.warm import forking

COMPILE_ALL = """
from __future__ import annotations  # `compile` inherits this, and the loader compiles in the same way
import json, marshal, os, sys
for name, source in json.load(sys.stdin).items():
    with open(os.path.join(sys.argv[1], name), "wb") as file:
        marshal.dump((source, compile(source, name, "exec")), file)
"""
USE_COMPILED = """
def _use_compiled(folder):
    import builtins, marshal, sys
    def compile(source, name, *arguments, real=builtins.compile, **options):
        try:
            with open(f"{folder}/{name}", "rb") as file:
                known, code = marshal.loads(file.read())
        except OSError:
            known = code = None
        return code if source == known else real(source, name, *arguments, **options)
    if sys.flags.isolated and sys.flags.no_site:  # as only node programs are started
        builtins.compile = compile
"""


@contextlib.contextmanager
def node_python(python, nvml):
    """Yield the path of a program that acts as `python`, on nodes that have this NVML. Every account can run it."""
    with tempfile.TemporaryDirectory(prefix="gpupython-", dir="/tmp") as name:
        folder = Path(name)
        copy, program, address = _copy_python(python, folder), folder / "bin/python3", folder / "server"
        program.parent.mkdir()
        places = [f'-DPYTHON="{copy}"', f'-DSERVER="{address}"']
        subprocess.run(["cc", *places, "-o", program, Path(__file__).with_name("python3.c")], check=True)
        subprocess.run(["chmod", "-R", "a+rx", folder], check=True)
        server = forking.command(copy, BARE_PYTHON, "node_server", str(address), find_spec("pynvml").origin)
        env = {"LANG": "C.UTF-8", "LD_LIBRARY_PATH": nvml, "ROOM": " " * forking.ROOM}
        with subprocess.Popen(server, env=env, stdin=subprocess.PIPE, start_new_session=True):
            eventually(address.exists)
            yield str(program)


def _copy_python(python, folder):
    """Make a Python in the folder that uses the libraries of this one, and the compiled programs. Return its path.

    Node programs ignore all of Python's variables and start-up files. But each begins with `import __future__`, and
    Python looks for that first in a zip file beside its library. A folder of that name serves as well.
    """
    asking = [python, "-I", "-S", "-c", "import sys; print(*sys.path[:2], sep='\\n')"]
    archive, library = map(Path, subprocess.check_output(asking, text=True).splitlines())
    copy, libraries, compiled = folder / "real/python3", folder / library.parent.name, folder / "compiled"
    for each in (copy.parent, libraries / archive.name, compiled):
        each.mkdir(parents=True)
    shutil.copy(os.path.realpath(python), copy)
    for entry in (entry for entry in library.parent.iterdir() if entry.name != archive.name):
        (libraries / entry.name).symlink_to(entry)
    added = f"{USE_COMPILED}_use_compiled({str(compiled)!r})\n"
    (libraries / archive.name / "__future__.py").write_text((library / "__future__.py").read_text() + added)
    sources = {name: source for program in bundle.PROGRAMS for name, source in bundle.sources_of(program).items()}
    subprocess.run([copy, "-I", "-c", COMPILE_ALL, compiled], input=json.dumps(sources), text=True, check=True)
    return copy
