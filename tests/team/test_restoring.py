"""A restored ledger, and the work of teammates, which only their own gates can list."""


def test_a_teammates_work_is_found_again_as_theirs(team):
    ann, bob = team.ann, team.bob
    ann.gpu("backup", "copy.db")
    lease = bob.hold("--on", "n2", "-g", "2")
    was = bob.reaches(lease, "running")
    ann.kill_coordinator()
    ann.gpu("backup", "--restore", "copy.db")
    ann.restart_coordinator()

    ann.gpus_reach("n2", ["leased", "leased"])
    found = bob.reaches(lease, "running")
    assert (found["account"], found["gpus"]) == (bob.name, was["gpus"])
    bob.gpu("release", lease)
    ann.gpus_reach("n2", ["free", "free"])
