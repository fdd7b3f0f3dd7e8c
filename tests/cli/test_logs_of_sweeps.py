"""`gpu logs` reads a sweep with one call for each node, and prints what each member's own `gpu logs` would."""

import shutil

from tests.support.user import UNTIL_DONE
from tests.support.waiting import eventually

# Member 1 crashes once, and member 7 goes on running.
JOB = f"""n=$GPU_ARRAY_INDEX; printf 'half\\rmember %s\\n' $n
if [ $n = 1 ] && mkdir crashed 2>/dev/null; then exit 9; fi
if [ $n = 7 ]; then {UNTIL_DONE[-1]}; fi"""


def test_a_sweep_takes_one_call_for_each_node_and_odd_members_are_read_singly(cluster):
    sweep = cluster.detach("run", "--restart", "--array", "0-7", "--", "sh", "-c", JOB)
    cluster.written(f"started.{sweep}.7")
    for number in range(7):
        cluster.reaches(f"{sweep}.{number}", "completed")
    eventually(lambda: "member 7" in cluster.gpu("logs", f"{sweep}.7").stdout)

    (spy := cluster.project / "spy/ssh").parent.mkdir()
    real = shutil.which("ssh", path=cluster.env["PATH"])
    spy.write_text(f'#!/bin/sh\necho "$*" >> {spy}.calls\nexec {real} "$@"\n')
    spy.chmod(0o755)
    whole = cluster.gpu("logs", sweep, env={"PATH": f"{spy.parent}:{cluster.env['PATH']}"})
    assert whole.stdout == "".join(f"half\rmember {number}\n" for number in (0, 1, 1, 2, 3, 4, 5, 6, 7))
    assert f"lease {sweep}.1 went down here" in whole.stderr and f"lease {sweep}.7: running" in whole.stderr
    assert 1 <= spy.with_suffix(".calls").read_text().count("gpucoord-job_rpc") <= 4  # two nodes, and member 1 twice
    assert cluster.gpu("logs", sweep, "-n", "1").stdout == "".join(f"member {number}\n" for number in range(8))

    token = cluster.ask("track", lease=f"{sweep}.3")["token"]
    [log] = [log for node in cluster.nodes for log in cluster.state_dir(node).glob(f"runs/{token}.*/main.log")]
    log.unlink()
    rest = cluster.gpu("logs", sweep)
    assert rest.stdout == whole.stdout.replace("half\rmember 3\n", "")
    assert f"lease {sweep}.3's log has been deleted" in rest.stderr
