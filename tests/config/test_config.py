import json
import re
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

import pytest

from gpucoord.cli.setup.add_nodes import read_host
from gpucoord.cli.setup.doctor_checks import check_config
from gpucoord.common.errors import BadRequest, GpuError
from gpucoord.config.edit import add_nodes, remove_node
from gpucoord.config.hooks import url_of
from gpucoord.config.keys import KEYS
from gpucoord.config.read import load, parse
from gpucoord.model.settings import NodeSpec, Settings

EXAMPLE = (Path(__file__).parents[2] / "config.example.toml").read_text()
CLEAN = (
    '# café\n[coordinator]\npoll = "5s"\n\n[nodes.n1]  # first\nssh = "me@n1"  # why "#1"\n# about policy\n[policy]\n'
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_from_windows_reads_and_edits_like_a_clean_one(tmp_path, encoding, newline):
    path = tmp_path / "config.toml"
    original = CLEAN.replace("\n", newline).encode(encoding)
    path.write_bytes(original)
    assert load(path) == parse(CLEAN)
    add_nodes(path, [NodeSpec("a.b", "a.b")])
    assert path.read_bytes().startswith(original)
    remove_node(path, "n1")
    assert load(path).nodes == (NodeSpec("a.b", "a.b"),)
    assert re.findall("#.*", path.read_text(encoding)) == re.findall("#.*", CLEAN)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_config_or_a_secret_in_another_encoding_is_refused_and_left_alone(tmp_path, encoding):
    path = tmp_path / "config.toml"
    path.write_text(CLEAN, encoding)
    [hook] = parse(f'[[hooks]]\nkind = "slack"\nurl_file = "{path}"').hooks
    for read in (lambda: load(path), lambda: remove_node(path, "n1"), lambda: url_of(hook)):
        with pytest.raises(BadRequest, match=r"config\.toml is not UTF-8 text .*: save it as UTF-8$"):
            read()
    assert path.read_text(encoding) == CLEAN


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("[nodes.n1]", ""),
        ("# top\n[nodes.n1] # a\ncap = 1 # b\n\n# c\n[nodes.n10]\n", "# top\n# a\n# b\n# c\n[nodes.n10]\n"),
        ("[nodes.n0]\n\n[nodes.n1]\n\n[nodes.n2]\n", "[nodes.n0]\n\n[nodes.n2]\n"),
        ("[nodes.n0]\n[policy]\n[ nodes . 'n1' ]\n# c\n[notices]\n", "[nodes.n0]\n[policy]\n# c\n[notices]\n"),
        ("[nodes.n1]\r\n# c\r\n[policy]\r\n[nodes.n2]\r\n", "# c\r\n[policy]\r\n[nodes.n2]\r\n"),
        ("[nodes]\n[nodes.n1]\nssh = '''\n#1'''\n# end", "[nodes]\n# end"),
        ('[nodes]\nn1.ssh = "a" # c\nn2.ssh = "b"\n', '[nodes]\n# c\nn2.ssh = "b"\n'),
    ],
)
def test_removing_a_node_leaves_its_comments_in_its_place(tmp_path, before, after):
    path = tmp_path / "config.toml"
    path.write_bytes(before.encode())
    remove_node(path, "n1")
    assert path.read_bytes().decode() == after


def test_new_nodes_go_last_with_only_the_keys_that_they_need(tmp_path):
    path = tmp_path / "config.toml"
    path.write_text(CLEAN.rstrip())
    add_nodes(path, [NodeSpec("n2", "n2"), NodeSpec("a.b", 'me@"x"')])
    assert path.read_text() == CLEAN + '\n[nodes.n2]\n\n[nodes."a.b"]\nssh = "me@\\"x\\""\n'


def test_the_editing_library_is_imported_only_to_edit():
    check = "import sys, gpucoord.config.edit; sys.exit('tomlkit' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


@pytest.mark.parametrize("key", KEYS["hooks"])
@pytest.mark.parametrize("value", ['"{} \'\\t."', '["{}\\u0000"]', '{{ a = "{}" }}', '["{}", 1]', '"{}:/ |"'])
def test_no_error_about_a_hook_quotes_a_value(key, value):
    with pytest.raises(BadRequest) as refusal:
        parse(f"[[hooks]]\n{key} = {value.format('https://example.org/s3cret')}")
    assert "s3cret" not in str(refusal.value)


def test_an_edit_keeps_a_link_and_a_mode(tmp_path):
    real, link = tmp_path / "real.toml", tmp_path / "config.toml"
    real.write_text(CLEAN)
    real.chmod(0o640)
    link.symlink_to(real)
    add_nodes(link, [NodeSpec("n2", "n2")])
    assert (link.is_symlink(), real.stat().st_mode & 0o777, len(load(real).nodes)) == (True, 0o640, 2)


def test_a_layout_that_cannot_be_edited_safely_is_left_alone(tmp_path):
    path, text = tmp_path / "config.toml", 'nodes = { n1 = { ssh = "x" } }\n'
    path.write_text(text)
    for edit in (lambda: add_nodes(path, [NodeSpec("n2", "n2")]), lambda: remove_node(path, "n1")):
        with pytest.raises(GpuError, match="by hand"):
            edit()
    assert path.read_text() == text


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("[node.n1]", "`nodes`"),
        ("[policy]\nkil_after = '1s'", "`kill_after`"),
        ("poll = '1s'", "under [coordinator]"),
        ("[coordinator]\npoll = 2", "2s"),
        ("[coordinator]\npoll = 2s", "line 2"),
        ("[coordinator]\npoll = '1ms'", "0.1s or more"),
        ("[coordinator]\nledger = 'here.db'", "starting with / or ~/, not 'here.db'"),
        ("[policy]\ncolour = 1", "the keys here are kill_after, empty_limit"),
        ("[policy]\nbackend = 'ssh'", "at the top"),
        ("backend = 'pbs'", "one of ssh, slurm, not 'pbs'"),
        ("[policy]\nurl_env = 'A'", "under [[hooks]]"),
        ("[hooks]\nkind = 'slack'", "in double brackets"),
        ("nodes = ['n1']", "[nodes.NAME]"),
        ("[nodes]\nn1 = 'host'", "[nodes.n1]"),
        ("[nodes.'a b']", "cannot name a node"),
        ("[nodes.n1]\nprobe = 'fast'", "auto, nvml, smi"),
        ('[nodes.n1]\nssh = "it\'s"', "after `ssh`"),
        ("[policy]\nignore_processes = 'Xorg'", "a list"),
        ("[policy]\nignore_memory = 500", "500M"),
        ("[users.ann]\nweight = true", "above zero"),
        ("[users.ann]\nweight = inf", "above zero"),
        ("[users.ann]\ncap = '4'", "users.ann.cap: expected a whole number"),
        ("[users.ann]\nguarantee = 4\ncap = 2", "users.ann.guarantee is 4, above its cap of 2"),
        ("[policy]\ncap = 4\nhard_cap = 2", "policy.cap is 4, above its hard_cap of 2"),
        ("[policy]\ncap = 2\n[users.ann]\nguarantee = 4", "above ann's cap of 2 GPUs"),
        ("[groups.nlp]\nmembers = ['ann']\ncap = 1\n[users.ann]\nguarantee = 2", "the group nlp's cap"),
        ("[groups.nlp]\nguarantee = 2", "nobody in it"),
    ],
)
def test_mistakes_are_named_with_their_fix(text, advice):
    with pytest.raises(BadRequest, match=re.escape(advice)):
        parse(text)


def test_the_example_has_every_key_at_its_default():
    keys = [key for table in KEYS.values() for key in table]
    assert [key for key in keys if not re.search(rf"^(# +)?{key} = ", EXAMPLE, re.MULTILINE)] == []
    settings = parse(EXAMPLE)
    assert replace(settings, nodes=()) == Settings()
    everything = parse(re.sub(r"(?m)^# (?=\w+ = |\[)", "", EXAMPLE))
    assert ([hook.kind for hook in everything.hooks], everything.unused) == (
        ["slack", "apprise", "json", "command"],
        (),
    )


def parts_of(now, then):
    """What is read today, without what has been added since."""
    if isinstance(then, dict):
        return {key: parts_of(now[key], value) for key, value in then.items()}
    return [parts_of(*pair) for pair in zip(now, then, strict=True)] if isinstance(then, list) else now


@pytest.mark.parametrize("release", ["0.1", "0.2", "0.3", "0.4", "0.6", "0.7"])
def test_a_config_of_each_release_means_what_it_did(release):
    """Each JSON file is what that release's own code read from the config beside it."""
    formats = Path(__file__).parents[1] / "formats"
    then = json.loads((formats / f"config-{release}.json").read_text())
    assert parts_of(asdict(load(formats / f"config-{release}.toml")), then) == then


@pytest.mark.parametrize(
    ("host", "name", "ssh"),
    [
        ("gpu1", "gpu1", "gpu1"),
        ("me@gpu1.example.org", "gpu1", "me@gpu1.example.org"),
        ("ssh://me@127.0.0.2:2222", "127.0.0.2", "ssh://me@127.0.0.2:2222"),
        ("big=-o Port=2222 gpu1", "big", "-o Port=2222 gpu1"),
    ],
)
def test_hosts_get_short_names(host, name, ssh):
    assert read_host(host) == NodeSpec(name, ssh)


def test_doctor_warns_of_a_hook_for_somebody_who_is_not_known(tmp_path):
    people = '[users.kim-k]\nslack = "U012AB3CD"\n[groups.vision]\nmembers = ["lee-l"]\n'
    hook = '[[hooks]]\nkind = "command"\ncommand = "true"\nusers = ["root", "root/ann", "kim-k", "lee-l", "rooot"]\n'
    [warning] = [each for each in check_config(tmp_path, parse(people + hook)) if each.level == "warning"]
    assert "is for rooot, and no account" in warning.text


def test_a_backend_has_any_case_and_a_no_break_space_is_named():
    assert parse('backend = "Slurm"').backend == "slurm"
    with pytest.raises(BadRequest, match=r"line 2.*no-break space"):
        parse('[policy]\ngrace =\N{NO-BREAK SPACE}"5m"')
