"""`gpu report` and the metrics, from a real coordinator."""

import csv
import json
import sys

from prometheus_client.parser import text_string_to_metric_families

from tests.support.waiting import eventually

HOSTILE = 'a"b\\c\nd} 1'


def test_a_report_has_what_was_really_held_and_used_and_what_a_node_would_do(lab):
    lab.boot(n1=2).serve(more='[prices]\ngpu_hour = 3600\ncurrency = "EUR"')
    lab.work_by_hand("n1", 1)
    lab.run("git", "init", "-q")
    first = lab.detach("run", "--", "python", "train.py", "600", env={"GPU_USER": "kim"})
    second = lab.detach("run", "--project", "<b>thesis", "true")
    eventually(lambda: lab.json("report")["total"]["active_h"] * 3600 > 3)
    lab.gpu("release", first, env={"GPU_USER": "kim"})
    lab.gpu("wait", second)

    report = lab.json("report", "--since", "1h")
    kim = next(row for row in report["rows"] if row["name"].endswith("/kim"))
    assert kim["cost"] >= kim["active_h"] * 3600 - 0.01 > 2
    assert report["total"]["unleased_h"] and report["total"]["energy_kwh"] and report["contended_h"]
    assert report["one_more_node"]["jobs"] == 2
    assert "COST EUR" in lab.gpu("report").stdout
    assert lab.gpu("report", "--by", "node", "--csv").stdout.splitlines()[1].startswith("n1,")
    assert "No GPU was held" in lab.gpu("report", "--month", "2020-02").stdout
    for flags in (["--since", "soon"], ["--since", "1h", "--until", "2h"], ["--month", "2999-01"], ["--month", "3"]):
        lab.gpu("report", *flags, code=2)

    retries = [lab.detach("retry", second), lab.detach("retry", second, "--without", "project")]
    others = [lab.detach("run", "--project", "", "true")]
    others += [lab.gpu("sbatch", "--parsable", "--project=batch", "--wrap", "true").stdout.strip()]
    lab.gpu("wait", *retries, *others)
    past = {row["id"]: row["project"] for row in csv.DictReader(lab.gpu("history", "--csv").stdout.splitlines())}
    assert [past[each] for each in (first, *retries, *others)] == ["project", "<b>thesis", "", "", "batch"]
    by_project = {row["name"]: row["starts"] for row in lab.json("report", "--by", "project")["rows"]}
    assert by_project == {"project": 1, "<b>thesis": 2, "batch": 1, "(no project)": 2}
    lab.gpu("report", "--html", "page.html")
    assert "<bdi>&lt;b&gt;thesis</bdi>" in (lab.project / "page.html").read_text()
    assert "There is no record" in lab.gpu("report", "--month", "2020-02", "--html", "-").stdout

    lab.gpu("backup", "copy.db")
    rows = json.loads(lab.run(sys.executable, "-m", "sqlite_utils", "rows", "copy.db", "past_leases").stdout)
    assert sorted(row["state"] for row in rows) == [*["completed"] * 5, "released"]


def test_metrics_parse_keep_text_as_text_and_say_when_the_coordinator_is_down(cluster):
    def samples(code=0):
        text = cluster.gpu("status", "--prometheus", code=code).stdout
        return [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    cluster.hold("-g", "4", "--name", HOSTILE)
    cluster.hold("-g", "4")
    cluster.set_gpu("n2", 1, "lost")
    cluster.gpus_reach("n2", ["free", "unhealthy"])
    found = samples()
    assert [(each.labels["name"], each.value) for each in found if each.name == "gpucoord_lease_gpus"] == [(HOSTILE, 4)]
    assert [each.value for each in found if each.name == "gpucoord_waiting_requests"] == [1]
    assert [each.value for each in found if each.name == "gpucoord_gpu_power_watts"] == [58] * 5
    assert len({(each.name, *each.labels.items()) for each in found}) == len(found)
    cluster.kill_coordinator()
    assert [(each.name, each.value) for each in samples(69)] == [("gpucoord_up", 0)]
