"""The values of `--param` and a person's ssh config come through whole, whatever is in them."""

import codecs
import math
import os
import tempfile
from pathlib import Path
from unittest.mock import patch

from hypothesis import given
from hypothesis import strategies as st

from gpucoord.client.entry import ssh_config
from gpucoord.client.submit.param_values import read_params
from gpucoord.client.submit.sweep_flags import read_sweep
from gpucoord.common.errors import BadRequest
from gpucoord.model.sweep import numbers
from gpucoord.node_programs.jobs.sweep_grid import fill, point
from tests.support.mutations import as_typed, damaged_text, refusable, sound_and

# Each line is one --param.
GRIDS = {
    "lr=1e-3,1e-4\nmodel.depth=18,50,101": 6,
    "+db/engine@main=[1,2],{a:1,b:(2,3)},it's\nnote='a,b',\"c\",d\\,e": 9,
}
CONFIGS = [
    "# mine\nInclude conf.d/*\n\nHost lab\n  HostName 10.0.0.1\n  User ann\n",
    '\ufeffHost *\r\n\tServerAliveInterval 30\r\nMatch exec "true"\r\n  Include other/config',
]


@sound_and(damaged_text, GRIDS)
def test_grids_of_parameters(text):
    settings = as_typed(text).split("\n")
    with refusable(text, GRIDS, BadRequest):
        sweep = read_sweep(None, settings, {})
        for setting, (name, values) in zip(settings, sweep.params.items(), strict=True):
            assert f"{name}={','.join(values)}".replace("\\", "") == setting.replace("\\", "")
        members = numbers(sweep.members)
        assert len(members) == GRIDS.get(text, math.prod(map(len, sweep.params.values())))
        for name, value in (last := point(sweep.for_nodes, members[-1])[1]).items():
            assert fill(f"<{{{name}}}>", last) == f"<{value}>" == f"<{sweep.params[name][-1]}>"


@given(st.lists(st.text("a1 ,=:.$%-é\n", min_size=1, max_size=6), min_size=1, max_size=4))
def test_values_whose_commas_are_escaped(values):
    listed = ",".join(value.replace(",", "\\,") for value in values)
    assert read_params([f"x={listed}"]) == {"x": values}


@sound_and(damaged_text, CONFIGS)
def test_our_line_goes_into_an_ssh_config_once_and_comes_out_without_a_trace(text):
    content = text.encode(errors="surrogatepass")
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, HOME=f"{folder}/a home[1]"):
        (config := Path(folder, "config")).write_bytes(content)
        assert not ssh_config.is_included(config)
        ssh_config.include(config)
        once = config.read_bytes()
        ssh_config.include(config)
        assert ssh_config.is_included(config) and config.read_bytes() == once
        assert ssh_config.exclude(config)
        # ssh cannot read a file with a byte order mark.
        assert config.read_bytes() == content.removeprefix(codecs.BOM_UTF8)
