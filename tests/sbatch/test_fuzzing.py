"""Any batch script, and any options of `sbatch` and `srun`, become a request that holds together, or are refused."""

import json
import os
import tempfile

from gpucoord.common.errors import BadRequest
from gpucoord.sbatch import script
from gpucoord.sbatch.shims.srun import Line
from gpucoord.sbatch.translation import translate
from tests.sbatch.test_translation import STATUS
from tests.support.mutations import damaged_text, refusable, sound_and, words_of

# Each has the GPUs on all its nodes together.
SCRIPTS = {
    "#!/bin/bash\n#SBATCH -N 2 --gres=gpu:a100:4 # two\n#SBATCH --time=1-12:00 -J 'a b'\n\nsrun python x.py\n": 8,
    '#!/bin/sh\n#SBATCH -a 1,3-9:2%2 -o "%x-%A_%4a.out"\n#SBATCH -G2 --mem=4G\nCUDA_VISIBLE_DEVICES=0,1 x\n': 2,
    "#!/bin/bash\n#SBATCH -n 4 -c 2 --gpus-per-task=1\nmodule load cuda\n#SBATCH --mem 1\n": 4,
}
OPTIONS = {
    "-N2-3 -n6 --ntasks-per-node=3 --gpus-per-task=1 --cpus-per-gpu=2 --mem-per-cpu=500M -m block:cyclic": 6,
    "-G 4 --ntasks-per-gpu=2 -w big[01-02] -x n[1-3,7] -C a100|h100 --mincpus=2 --mem-per-gpu=1G": 4,
    "--gres=gpu:1 -d afterok:12:13_2,afterany:5,singleton -b now+2hours --signal=B:USR1@120 -t 1:30:00": 1,
    "--exclusive --export=ALL,A=1,B='x,y' -b 2099-03-01T09:00 --open-mode=append -D runs --comment=x -e %j": 2,
}


def check(read, gpus):
    request, job, remarks, _ = translate(read, STATUS, {})
    tasks = job.batch["tasks_per_node"]
    assert gpus in (None, request.needs.size)
    assert len(tasks) == request.needs.node_count and min(tasks) >= 1 and job.batch["cpus_per_node"] >= 1
    assert request.time_s is None or request.time_s >= 60
    assert json.dumps(job.batch, allow_nan=False) and all(len(remark) < 1000 for remark in remarks)
    # The node gives these to `execve`.
    assert all(name and "=" not in name for name in job.batch["variables"])
    assert all(b"\0" not in os.fsencode(value) for value in job.batch["variables"].values())


@sound_and(damaged_text, SCRIPTS)
def test_scripts(text):
    with tempfile.NamedTemporaryFile() as file, refusable(text, SCRIPTS, BadRequest):
        file.write(content := text.encode(errors="surrogatepass"))
        file.flush()
        read = script.read([file.name], {})
        assert read.text.encode(errors="surrogateescape") == content
        check(read, SCRIPTS.get(text))


@sound_and(damaged_text, OPTIONS)
def test_options_of_sbatch(line):
    with refusable(line, OPTIONS, BadRequest):
        check(script.read([*words_of(line), "--wrap=true"], {}), OPTIONS.get(line))


@sound_and(damaged_text, OPTIONS)
def test_options_of_srun_outside_a_job(line):
    with refusable(line, OPTIONS, BadRequest):
        read = Line.read(["-lK1", "--mpi=none", *words_of(line), "true"])
        if "help" not in read.settings:
            check(read.as_script(), OPTIONS.get(line))
