"""One script asks the real Slurm and the shims the same questions, and both must give the same answers."""

import pytest

from gpucoord.sbatch.shims import install
from tests.slurm.conftest import mixed, on_slurm, real_slurm  # noqa: F401
from tests.support.shims import put_on_path

QUESTIONS = r"""
ask() { echo "line $BASH_LINENO: $1"; "$@" 2>/dev/null; echo "exit $?"; }
names() { for name in good bad long after array; do echo "s/^${!name}([|_.])/${name^^}\\1/"; done; }
named() { "$@" | sed -E "$(names)"; }
sorted() { "$@" | sort; }
await() { want=$1; shift; until [ "$(sorted "$@" | xargs)" = "$want" ]; do sleep 0.2; done; }
submit() { sbatch --parsable "$@" 2>/dev/null; }
states() { sacct -nXP -o state -j "$1" | cut -d' ' -f1; }
good=$(submit -J good -w n1 --wrap true)
bad=$(submit -J bad -w n1 --wrap 'exit 3')
long=$(submit -J a-very-long-name -N2 --gres=gpu:1 -c 2 --mem=2G -t 90 --comment=hi -o out/%x.log --wrap 'sleep 600')
after=$(submit -J after -d afterok:$long -t 5 --wrap true)
array=$(submit -J many -a 0-9%1 -t 2-0 -w n1 --wrap 'sleep 600')
await "COMPLETED FAILED RUNNING" states $good,$bad,$long
await "JobArrayTaskLimit None" squeue -h -j $array -o %r
await Dependency squeue -h -j $after -o %r

ask sorted named squeue -h -o '%i|%.8j|%3u|%t|%T|%D|%R|%r|%N|%K|%l|%k'
ask squeue -j $long -o '%.6C %c %m %B %.3l'
ask squeue -j $after -O name:4,state:.10,statecompact:3x,timeused:,numnodes
ask sorted named squeue --me -hr --states=PD --name=many --format=%i
ask squeue -h -j ${array}_4 -o %T
ask squeue -h -w n2 -u root -o %j
ask squeue -h -j $good
ask squeue -h -j $bad -t all -o '%t %R'
ask squeue -j $good
ask squeue -j 99999
ask squeue -j 99998,99999 -h
ask squeue -j x
ask squeue -t sleeping
ask sacct -j $bad -o jobname,state%-12,exit,nodelist,nnodes%3
ask named sacct -j $good -j $bad -o JobID,State,NodeList --parsable2
ask sacct -Xp -j $long -o jobname,timelimit,timelimitraw,end,user,nodelist
ask sacct -nX -j $long -o jobname,state
ask sacct -j 99999
ask sacct -o colour
ask sinfo -N -o '%N %D %t %T %a %E'
ask sinfo -s -o '%.8F %.4A %N'
ask sinfo -h -n n2 -O nodehost:5,statelong
ask scontrol show hostnames 'n[08-10,7],big'
ask scontrol show hostlist n1,n2,n3,n5
ask scontrol show job 99999
ask scontrol requeue 99999
scontrol show job $long | grep -oE '\b(JobName|JobState|TimeLimit|NodeList|NumNodes|WorkDir|StdOut|StdIn)=\S+'
ask scancel
ask scancel x
ask scancel 99999 $good
ask scancel -s USR1 $good
ask scancel "${array}_[3-5]" ${array}_9
ask sorted squeue -hr -j $array -o '%K %T'
ask scancel -u root -t PENDING
ask sorted squeue -h -o '%j %T'
ask scancel -n many
ask scancel $long
await "" squeue -h
await "CANCELLED CANCELLED CANCELLED" states $long,$after,${array}_0

ask srun sh -c 'exit 4'
ask sorted srun -N2 -n3 -l sh -c 'echo $SLURM_PROCID $SLURM_NTASKS $SLURMD_NODENAME'
echo text | ask srun -G 2 -w n1 -J cat sh -c 'cat; echo $SLURM_JOB_NAME $CUDA_VISIBLE_DEVICES'
ask srun
greet() { echo hello; }; export -f greet; ask srun bash -c greet
"""


def answers(lab):
    (lab.project / "out").mkdir()
    process = lab.spawn("bash", "-c", QUESTIONS)
    return process.communicate()[0].decode().replace(str(lab.project), "PROJECT").splitlines()


@pytest.mark.timeout(400)
def test_the_shims_answer_as_slurm_does(on_slurm, lab):  # noqa: F811
    expected = answers(on_slurm)
    assert (
        "ARRAY_[1-9%1]|    many|roo|PD|PENDING|1|(JobArrayTaskLimit)|JobArrayTaskLimit||1-9%1|2-00:00:00|(null)"
        in expected
    )
    assert answers(put_on_path(mixed(lab).serve())) == expected


def test_our_slurm_back_end_runs_no_shim_that_is_first_on_the_path(on_slurm):  # noqa: F811
    folder = on_slurm.project / "shims"
    install.write(str(folder), may_shadow=True)
    for shim in folder.iterdir():
        shim.write_text(shim.read_text().replace("\nset --", f'\necho "$0" >> {folder}/called; exit 1\nset --'))
    env = {"PATH": f"{folder}:{on_slurm.env['PATH']}"}
    assert on_slurm.gpu("run", "--nodes", "2", "--", "echo", "ran", env=env).stdout == "ran\n"
    on_slurm.gpu("release", on_slurm.detach("run", "--", "sleep", "600", env=env), env=env)
    on_slurm.gpu("history", env=env)
    assert not (folder / "called").exists()
    on_slurm.run("squeue", env=env, code=1)
    assert (folder / "called").exists()
