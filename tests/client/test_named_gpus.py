"""A job whose own code sets CUDA_VISIBLE_DEVICES gets the GPUs that it will use."""

import pytest

from gpucoord.client.named_gpus.requesting import with_gpus_as_numbered
from gpucoord.client.named_gpus.search import settings_in
from gpucoord.client.named_gpus.setting import GpuSetting
from gpucoord.common.errors import BadRequest
from gpucoord.model.needs import Needs
from gpucoord.model.request import Kind, Request
from tests.support.projects import write

SETS = 'import os\nos.environ["CUDA_VISIBLE_DEVICES"] = "1"\n'


def found(folder, script, files, **env):
    write(folder, files)
    return settings_in(script, str(folder), env)


@pytest.mark.parametrize(
    ("script", "files", "where"),
    [
        ("python a.py", {"a.py": "import torch, b as c", "b.py": "import a\nfrom d import x"}, "d.py"),
        ("python exp/a.py", {"exp/a.py": "def f():\n    import b"}, "exp/b.py"),
        ("python -m p.a", {"p/a.py": "from .q import (\n  x,\n  b,\n)"}, "p/q/b.py"),
        ("python -m p", {"p/__main__.py": "from . import q", "p/q/__init__.py": "from ..b import *"}, "p/b.py"),
        ("python a.py", {"a.py": "import p.q"}, "src/p/__init__.py"),
        ("python a.py", {"a.py": "import b"}, "on/path/b.py"),
        ("./go", {"go": "#!/bin/sh\ncd exp && python a.py", "exp/a.py": "import b"}, "exp/b.py"),
    ],
)
def test_imports_are_followed(tmp_path, script, files, where):
    settings = found(tmp_path, script, files | {where: SETS, "unused.py": SETS}, PYTHONPATH="on/path")
    assert settings == [GpuSetting(f"CUDA_VISIBLE_DEVICES in line 2 of {where}", (1,), True)]


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("os.environ['V']='2, 3'  # ours", ((2, 3), True)),
        ("os.environ.update({'V': '2', 'A': '7'})", ((2,), True)),
        ("os.environ.update(V='2')", ((2,), True)),
        ("os.putenv('V', str(2))", ((2,), True)),
        ("os.system('V=2 python b.py --seed 7')", ((2,), True)),
        ("def use():\n    os.environ['V'] = '2'", ((2,), False)),
        ("os.environ['V'] = args.gpu\nprint(os.environ['V'])", ((), True)),
        ("os.environ['V'] = ','.join(ids)", ((), True)),
        ("if debug: os.environ['V'] = '2'", ((2,), False)),
        (
            "def select(device):\n    if cpu:\n        pass\n    elif device:\n        os.environ['V'] = device",
            ((), False),
        ),
        ("os.environ['V'] = ''", None),
        ("report = {'V': seen}", None),
        ("os.environ['V'] = '-1'", None),
        ("# os.environ['V'] = '2'", None),
        ("'''Run it so: V=2 python a.py'''", None),
        ("assert os.environ['V'] == '2'", None),
        ("if 'V' not in os.environ:\n    os.environ['V'] = '2'", None),
        ("own = os.environ['V'].split(',')\nos.environ['V'] = own[rank]", None),
        ("if __name__ == '__main__':\n    os.environ['V'] = '2'", None),
    ],
)
def test_what_counts_as_a_setting_in_an_imported_module(tmp_path, code, expected):
    settings = found(tmp_path, "python a.py", {"a.py": "import m", "m.py": code.replace("V", "CUDA_VISIBLE_DEVICES")})
    assert [(each.numbers, each.is_certain) for each in settings] == ([expected] if expected else [])


@pytest.mark.parametrize(
    ("code", "is_certain"),
    [
        ("def main():\n    if x:\n        pass\n\n    os.environ['V'] = args.gpu\nmain()", True),
        ("@hydra.main()\ndef go():\n    os.environ['V'] = '2'", True),
        ("def unused():\n    os.environ['V'] = '2'", False),
        ("if x:\n    pass\nif __name__ == '__main__':\n    os.environ['V'] = '2'", True),
        ("def main():\n    if args.gpu:\n# why\n        x = 1\n        os.environ['V'] = args.gpu", False),
        ("if (\n    x\n):\n    with y:\n        os.environ['V'] = '2'", False),
    ],
)
def test_a_line_of_the_program_itself_is_certain_unless_it_is_in_a_branch(tmp_path, code, is_certain):
    (setting,) = found(tmp_path, "python a.py", {"a.py": code.replace("V", "CUDA_VISIBLE_DEVICES")})
    assert setting.is_certain == is_certain


@pytest.mark.parametrize(
    "script",
    [
        "python a.py --gpu $V",
        'if [ -z "$V" ]; then\n  export V=0\nfi',
        'if [ -z "$V" ]; then export V=0; fi',
        '[ "$V" ] || export V=0',
    ],
)
def test_passing_the_variable_on_or_giving_it_a_default_is_no_setting(tmp_path, script):
    files = {"a.py": "os.environ['CUDA_VISIBLE_DEVICES'] = args.gpu"}
    assert found(tmp_path, script.replace("V", "CUDA_VISIBLE_DEVICES"), files) == []


@pytest.mark.parametrize(
    ("script", "numbers"),
    [
        ("python doc.py", []),
        ("cat <<EOF\nV=2,3 python a.py\nEOF\nV=0 work", [(0,)]),
        ("cat <<EOF | sh\nV=2 work\nEOF", [(2,)]),
        ('echo "next: python a.py" >&2\ncp a.py runs/ && work', []),
        ("sh -c ruff check a.py", []),
        ("cp a.py runs/ && python a.py", [(1,)]),
        ("echo python a.py | parallel", [(1,)]),
        ("echo $(python a.py)", [(1,)]),
        ("python after_doc.py", [(1,)]),
    ],
)
def test_text_that_does_not_run_is_no_setting(tmp_path, script, numbers):
    files = {"a.py": SETS, "doc.py": f'"""Usage:\n{SETS}"""', "after_doc.py": f'x = """\n"""\n{SETS}"""End."""'}
    assert [each.numbers for each in found(tmp_path, script.replace("V", "CUDA_VISIBLE_DEVICES"), files)] == numbers


@pytest.mark.parametrize(
    ("flags", "code", "numbers"),
    [
        ("", "GPU = '3'  # mine\nSET GPU", (3,)),
        ("", "GPU = '3'\nif x: GPU = y\nSET GPU", ()),
        ("--gpu-id=2,3", "SET args.gpu_id", (2, 3)),
        ("--gpu 3", "p.add_argument('--gpu', default=1)\nSET str(args.gpu)", (3,)),
        ("--seed 3", "p.add_argument('--gpu', type=str, default='1,2')\nSET args.gpu", (1, 2)),
        ("--gpu {g}", "p.add_argument('--gpu', default='1')\nSET args.gpu", ()),
        ("-g 0", "p.add_argument('--gpu', '-g', default='1')\nSET args.gpu", ()),
        ("--gpu 3", "args.gpu = pick()\nSET args.gpu", ()),
    ],
)
def test_a_constant_or_a_flag_gives_its_numbers(tmp_path, flags, code, numbers):
    files = {"a.py": code.replace("SET", "os.environ['CUDA_VISIBLE_DEVICES'] =")}
    assert [each.numbers for each in found(tmp_path, f"python a.py {flags}", files)] == [numbers]


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("\ufeff" + SETS.replace("\n", "\r\n"), ((1,), True)),
        (SETS.replace('"1"', "(\n    '1'\n)") + "pattern = '\\d'", ((1,), True)),
        (SETS + "print 'from another Python'", ((), False)),
        (SETS + "x = " + "(" * 10_000, ((), False)),
    ],
    ids=["from Windows", "on many lines", "another Python", "too deep"],
)
def test_a_file_is_read_as_python_reads_it(tmp_path, recwarn, code, expected):
    assert [(each.numbers, each.is_certain) for each in found(tmp_path, "python a.py", {"a.py": code})] == [expected]
    assert not recwarn


def test_python_in_the_command_counts_too():
    assert [each.numbers for each in settings_in(f"python -c {SETS}", None, {})] == [(1,)]


def test_a_script_that_divides_the_gpus_that_it_was_given_is_left_alone():
    loop = "for gpu in ${CUDA_VISIBLE_DEVICES//,/ }; do\nCUDA_VISIBLE_DEVICES=$gpu work &\ndone"
    assert settings_in(loop, None, {}) == []


@pytest.mark.parametrize(
    ("needs", "numbers", "is_certain", "gpu_ids"),
    [
        (Needs(2), (3,), True, (0, 3)),
        (Needs(2), (), True, (0, 1)),
        (Needs(1, gpu_ids=(5,)), (), True, (5,)),
        (Needs(0), (0,), False, ()),
        (Needs(1), (), False, ()),
        (Needs(1), (2, 3), False, ()),
        (Needs(0), (0,), True, "--gpu-ids 0,"),
        (Needs(1), (2, 3), True, "--gpu-ids 2,3"),
        (Needs(1, gpu_ids=(5,)), (2,), True, "--gpu-ids 2,"),
    ],
)
def test_the_request_takes_those_gpus_or_is_refused(needs, numbers, is_certain, gpu_ids):
    arguments = Request(Kind.JOB, needs), [GpuSetting("here", numbers, is_certain)], None, print
    if isinstance(gpu_ids, str):
        with pytest.raises(BadRequest, match=gpu_ids):
            with_gpus_as_numbered(*arguments)
    else:
        assert with_gpus_as_numbered(*arguments).needs.gpu_ids == gpu_ids


def test_a_job_gets_the_gpu_that_its_module_names_on_whichever_node_has_that_free(lab):
    lab.boot(n1=2, n2=2).serve().hold("--gpu-ids", "1")
    write(lab.project, {"setup_gpu.py": SETS, "a.py": "import setup_gpu"})
    lease = lab.reaches(lab.detach("run", "python", "a.py"), "completed")
    assert [(gpu["node"], gpu["index"]) for gpu in lease["gpus"]] == [("n2", 1)]
    assert "whole nodes" in lab.gpu("run", "--nodes", "2", "python", "a.py", code=2).stderr
    assert "use --gpu-ids" in lab.gpu("run", "CUDA_VISIBLE_DEVICES=1", "true", code=2).stderr

    write(lab.project, {"setup_gpu.py": SETS.replace("1", "0")})
    assert "Ask for --gpu-ids 0" in lab.gpu("retry", lease["id"], code=2).stderr
    write(lab.project, {"setup_gpu.py": SETS})
    assert "n2:1" in lab.gpu("retry", lease["id"], "--without", "gpu-ids", "--dry-run").stdout
    write(lab.project, {"setup_gpu.py": ""})
    assert "add --without gpu-ids" in lab.gpu("retry", lease["id"], "--dry-run").stderr

    write(lab.project, {"setup_gpu.py": SETS})
    booking = lab.gpu("reserve", "--at", "+2h", "-t", "1h").stdout.strip()
    assert "booking with --gpu-ids 1" in lab.gpu("run", "-d", "--in", booking, "python", "a.py", code=2).stderr
