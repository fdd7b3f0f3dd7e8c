"""Real container engines for one account of a `Site`, with an image that is made from busybox."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.waiting import eventually

IMAGE = "localhost/toolbox"
# Loops until the test makes the file `done`.
WAIT = "until [ -e done ]; do sleep 0.15; done"


def make_root(folder):
    """Fill a folder with what a container needs. Apptainer runs such a folder as it is."""
    busybox = shutil.which("busybox")
    if not busybox or b"not a dynamic" not in subprocess.run(["ldd", busybox], capture_output=True).stderr:
        pytest.skip("the image is made from Debian's busybox-static")
    for name in ("bin", "etc", "tmp", "var/tmp", "proc", "dev", "sys"):
        (folder / name).mkdir(parents=True)
    for name in ("passwd", "group", "only-in-image"):
        (folder / "etc" / name).touch()
    shutil.copy(busybox, folder / "bin/busybox")
    for name in set(subprocess.check_output([busybox, "--list"], text=True).split()) - {"busybox"}:
        (folder / "bin" / name).symlink_to("busybox")
    return folder


def _in_machine(site, machine, script):
    pid = site.nodes[machine].sshd.process.pid
    subprocess.run(["nsenter", f"--target={pid}", "--mount", "sh", "-ec", script], check=True)


def hide_engines(site, machine):
    """Take the installed engines from a machine, so that it has only those that a test gives it."""
    for name in ("docker", "podman", "apptainer", "singularity"):
        _in_machine(site, machine, f"[ ! -e /usr/bin/{name} ] || mount --bind /dev/null /usr/bin/{name}")


def _need_user_namespaces(person):
    if person.run("unshare", "--user", "--map-root-user", "--mount", "true", code=None).returncode:
        pytest.skip("this kernel gives an ordinary user no user namespace")


def give_podman(person):
    """Set up rootless Podman. Each simulated GPU is a CDI device that leaves a variable with its number."""
    if not all(shutil.which(name, path="/usr/bin") for name in ("podman", "runc", "newuidmap", "catatonit")):
        pytest.skip("Podman is not installed")
    _need_user_namespaces(person)
    site, node = person.site, person.site.nodes[person.machine]
    devices = [{"name": uuid, "containerEdits": {"env": [f"HAS_GPU_{at}=1"]}} for at, uuid in enumerate(node.uuids)]
    (spec := node.folder / "cdi").mkdir()
    (spec / "nvidia.json").write_text(json.dumps({"cdiVersion": "0.3.0", "kind": "nvidia.com/gpu", "devices": devices}))
    _in_machine(
        site, person.machine, f"mount -t tmpfs none /run; mkdir /run/cdi /run/sshd; mount --bind {spec} /run/cdi"
    )
    shutil.chown(person.env["XDG_RUNTIME_DIR"], person.name)  # Podman insists on that.
    person.run("mkdir", "-p", f"{person.env['HOME']}/.config/containers")
    config = person.home / ".config/containers"
    own = node.folder / f"podman-{person.name}"
    person.write(config / "storage.conf", f'[storage]\ndriver = "vfs"\nrunroot = "{own}/run"\n')
    engine = f'runtime = "runc"\ncgroup_manager = "cgroupfs"\nevents_logger = "file"\ntmp_dir = "{own}/tmp"\n'
    # With locks in files, Podman leaves nothing in /dev/shm.
    person.write(config / "containers.conf", f'[engine]\n{engine}lock_type = "file"\n')
    if not (archive := site.root / "toolbox.tar").exists():
        shutil.make_archive(site.root / "toolbox", "tar", make_root(site.root / "toolbox"))
    person.run("podman", "import", "--quiet", str(archive), IMAGE)
    if (trial := person.run("podman", "run", "--rm", "--network=host", IMAGE, "true", code=None)).returncode:
        pytest.skip(f"rootless Podman does not run here: {trial.stderr}")


def give_docker(person):
    """Return the variables with which Docker's real command reaches a daemon, which is Podman with Docker's API."""
    if not (docker := shutil.which("docker")):
        pytest.skip("Docker's command is not installed")
    give_podman(person)
    (folder := person.site.root / "docker-bin").mkdir()
    (folder / "docker").symlink_to(docker)
    (folder / "nvidia-ctk").symlink_to("/bin/false")  # This daemon accepts --gpus, and ignores it.
    socket = person.site.nodes[person.machine].folder / "docker.sock"
    person.spawn("podman", "system", "service", "--time=0", f"unix://{socket}", stderr=subprocess.DEVNULL)
    eventually(socket.exists)
    return {"DOCKER_HOST": f"unix://{socket}", "PATH": f"{folder}:{person.env['PATH']}"}


def give_apptainer(person):
    """Return an image, after putting Apptainer on the PATH of every machine."""
    program = os.environ.get("GPUCOORD_APPTAINER") or shutil.which("apptainer")
    if not program:
        pytest.skip("Apptainer is not installed")
    _need_user_namespaces(person)
    site, prefix = person.site, Path(program).resolve().parents[1]
    # It knows its own path, and the checkout may be in a folder that other accounts cannot enter.
    closed = [folder for folder in prefix.parents if not folder.stat().st_mode & 1]
    for machine in site.nodes if closed else ():
        held = site.nodes[machine].folder / "apptainer"
        script = f"mkdir {held}; mount --bind {prefix} {held}; mount -t tmpfs none {closed[-1]}"
        _in_machine(site, machine, f"{script}; mkdir -p {prefix}; mount --bind {held} {prefix}")
    (site.bin / "apptainer").write_text(f'#!/bin/sh\nexec {prefix}/bin/apptainer "$@"\n')
    (site.bin / "apptainer").chmod(0o755)
    image = str(make_root(site.root / "sandbox"))
    if (trial := person.run("apptainer", "exec", image, "true", code=None)).returncode:
        pytest.skip(f"Apptainer does not run here: {trial.stderr}")
    return image
