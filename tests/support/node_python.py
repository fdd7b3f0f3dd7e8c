"""The Python of lab nodes. It is a real Python that is handed each module of a node program already compiled.

Every test has new nodes, and compiling the programs on each of them took a quarter of a test's CPU time.
A module whose source differs from the one that was compiled, such as the last release's, is compiled as usual.
"""

import contextlib
import json
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from gpucoord.node_programs import bundle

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
def node_python(python):
    """Yield the path of a script that acts as `python`. Every account can run it."""
    with tempfile.TemporaryDirectory(prefix="gpupython-", dir="/tmp") as folder:
        script = Path(folder, "python3")
        script.write_text(f'#!/bin/sh\nexec {shlex.quote(str(copy_python(python, Path(folder))))} "$@"\n')
        subprocess.run(["chmod", "-R", "a+rx", folder], check=True)
        yield script


def copy_python(python, folder):
    """Make a Python in the folder that uses the libraries of this one, and the compiled programs. Return its path.

    Node programs ignore all of Python's variables and start-up files. But each begins with `import __future__`, and
    Python looks for that first in a zip file beside its library. A folder of that name serves as well.
    """
    asking = [python, "-I", "-S", "-c", "import sys; print(*sys.path[:2], sep='\\n')"]
    archive, library = map(Path, subprocess.check_output(asking, text=True).splitlines())
    copy, libraries, compiled = folder / "bin/python3", folder / library.parent.name, folder / "compiled"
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
