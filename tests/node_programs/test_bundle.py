"""Each program's bundle is complete, and runs on a bare Python."""

import ast
import importlib
import os
import subprocess
import sys

import pytest

from gpucoord.node_programs import bundle
from gpucoord.node_programs.common.compile_in_child import compile_in_child
from gpucoord.node_programs.loader import PACKAGE, READY

PYTHON = os.environ.get("GPUCOORD_OLDEST_PYTHON") or sys.executable
each_program = pytest.mark.parametrize("program", bundle.PROGRAMS)


def imports(node):
    """Yield what the code may import when it runs, also inside its functions."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        is_package = node.module.startswith(PACKAGE) and hasattr(importlib.import_module(node.module), "__path__")
        yield from (f"{node.module}.{alias.name}" if is_package else node.module for alias in node.names)
    else:
        for child in ast.iter_child_nodes(node):
            yield from imports(child)


def run(program, script, home):
    command, stdin = bundle.python_command(PYTHON, program, script)
    return subprocess.run(command, input=stdin, env={"HOME": str(home)}, capture_output=True)


@each_program
def test_a_bundle_has_exactly_the_modules_that_its_program_imports(program):
    ours = {name: source for name, source in bundle.sources_of(program).items() if name != "pynvml"}
    needed = {name for source in ours.values() for name in imports(ast.parse(source))}
    needed = {name for name in needed if name.partition(".")[0] not in sys.stdlib_module_names} | {next(iter(ours))}
    if program in ("probe", "gate"):
        needed.add(f"{PACKAGE}.common.compile_in_child")  # the loader imports this one
    assert needed == set(bundle.sources_of(program))


@each_program
def test_a_bundle_imports_on_a_bare_python_without_loading_typing(program, tmp_path):
    """The wrong argument ends the program after its imports, and before `main` does anything."""
    hook = "import sys; sys.modules['typing'] = None\n"
    result = run(program, hook + bundle.script(program, no_such_argument=1), tmp_path)
    assert result.stdout == READY and b"no_such_argument" in result.stderr, result.stderr.decode()


def test_compiled_code_is_kept_where_jobs_have_run_and_a_damaged_copy_is_replaced(tmp_path):
    script = bundle.script("job_rpc", verb="find", args={"node": "n1", "lease": None}, state_home=None)
    answer = READY + b'{"runs": []}\n'
    assert run("job_rpc", script, tmp_path).stdout == answer and not list(tmp_path.iterdir())
    (folder := tmp_path / ".local/state/gpucoord/lib").mkdir(parents=True)
    assert run("job_rpc", script, tmp_path).stdout == answer
    [cached] = folder.iterdir()
    cached.write_bytes(cached.read_bytes()[:100])
    assert run("job_rpc", script, tmp_path).stdout == answer and cached.stat().st_size > 100


def test_the_dial_program_stays_small():
    assert len(bundle.script("dial", prefix="", cluster="")) < 5000


def test_a_child_compiles_source_and_any_failure_leaves_the_work_to_the_caller(monkeypatch):
    def refuse():
        raise BlockingIOError

    names = {}
    exec(compile_in_child({"library": "answer = 6 * 7"}, 0)["library"], names)
    assert names["answer"] == 42
    assert compile_in_child({"library": "def"}, 0) == {}
    monkeypatch.setattr(os, "fork", refuse)
    assert compile_in_child({"library": "answer = 42"}, 0) == {}
