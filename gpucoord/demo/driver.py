"""A simulated NVIDIA driver, which is also the lab's `nvidia-smi` and its `train.py`.

It starts for every reading, so it imports only the quickest modules of the standard library.
A node's driver is a folder of plain files, so that a stand-in for NVML can read it too:

    driver      VERSION CONDITION SECONDS       ok, slow, wedged or mismatch
    gpus        a line a GPU: UUID TOTAL_MIB UNLISTED_MIB FAULT MODEL. With a total of 0, it reports no memory
                fault: ok, lost, reset, ecc (on a card with no recovery action), contained, drain, remap or exclusive
    procs/*     PID INDEX MIB TYPE NAME         listed for as long as that process lives
    topo        if it is there, what the lab's script prints for `nvidia-smi topo -m`
    mig         if it is there, a line an instance: GPU_INDEX PROFILE TOTAL_MIB UUID. They are numbered after the GPUs
    lively      if it is there, the load of busy GPUs varies. Otherwise it is always 97 %
"""

from __future__ import annotations

import math
import os
import sys
import time

MISMATCH, GPU_LOST, NO_DEVICES = 18, 15, 6


def folder_of_this_node() -> str:
    return os.path.join(os.environ["GPUCOORD_LAB"], os.environ.get("HOSTNAME") or os.uname().nodename, "driver")


def read_gpus(folder: str) -> list[list[str]]:
    with open(os.path.join(folder, "gpus")) as lines:
        return [line.rstrip("\n").split(" ", 4) for line in lines]


def read_instances(folder: str) -> list[list[str]]:
    if not os.path.exists(path := os.path.join(folder, "mig")):
        return []
    with open(path) as lines:
        return [line.split() for line in lines]


def read_condition(folder: str) -> list[str]:
    with open(os.path.join(folder, "driver")) as file:
        return file.read().split()


def replace_file(path: str, text: str) -> None:
    partial = os.path.join(os.path.dirname(path), f".{os.getpid()}")
    with open(partial, "w", errors="surrogateescape") as file:
        file.write(text)
    os.replace(partial, path)


def add_process(folder: str, pid: int, index: int, mib: int, kind: str = "C", name: str = "python") -> None:
    replace_file(os.path.join(folder, "procs", f"{pid}-{index}"), f"{pid} {index} {mib} {kind} {name}\n")


def read_processes(folder: str, index: int) -> list[list[str]]:
    processes = []
    for name in sorted(os.listdir(os.path.join(folder, "procs"))):
        if name.endswith(f"-{index}") and _is_alive(name.partition("-")[0]):
            with open(os.path.join(folder, "procs", name), errors="surrogateescape") as file:
                processes.append(file.read().rstrip("\n").split(" ", 4))
    return processes


def _is_alive(pid: str) -> bool:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b") ")[2][:1] not in (b"Z", b"")
    except OSError:
        return False


def nvidia_smi(arguments: list[str]) -> int:
    folder = folder_of_this_node()
    while read_condition(folder)[1] == "wedged":
        time.sleep(0.05)
    version, condition, seconds = read_condition(folder)
    time.sleep(float(seconds))
    if condition == "mismatch":
        print("Failed to initialize NVML: Driver/library version mismatch")
        return MISMATCH
    gpus = list(enumerate(read_gpus(folder)))
    if "-i" in arguments:
        gpus = gpus[int(arguments[arguments.index("-i") + 1]) :][:1]
    if not gpus:
        print("No devices were found")
        return NO_DEVICES
    lost = [index for index, gpu in gpus if gpu[3] == "lost"]
    is_recent = int(version.partition(".")[0]) >= 580
    for index in lost:
        label = f"GPU{index}: " if is_recent else "GPU "
        print(f"Unable to determine the device handle for {label}0000:{index + 1:02X}:00.0: Unknown Error")
    survivors = [(index, gpu) for index, gpu in gpus if index not in lost]
    if survivors and (is_recent or not lost):
        if "-x" in arguments:
            body = "".join(_xml(folder, index, gpu) for index, gpu in survivors)
            document = f"<nvidia_smi_log><driver_version>{version}</driver_version>\n{body}</nvidia_smi_log>\n"
            sys.stdout.flush()
            sys.stdout.buffer.write(b'<?xml version="1.0" ?>\n' + document.encode(errors="surrogateescape"))
        else:
            for index, gpu in survivors:
                print(f"GPU {index}: {gpu[4]} (simulated; UUID: {gpu[0]})")
                for number, (_, each) in enumerate(_instances_of(folder, index)):
                    print(f"  MIG {each[1]}     Device  {number}: (UUID: {each[3]})")
    return GPU_LOST if lost else 0


def _instances_of(folder: str, index: int) -> list[tuple[int, list[str]]]:
    numbered = enumerate(read_instances(folder), len(read_gpus(folder)))
    return [(own_index, each) for own_index, each in numbered if int(each[0]) == index]


def _listing(processes: list[list[str]], place: str = "") -> str:
    """Names are not escaped, because the real nvidia-smi does not escape them."""
    return "".join(
        f"<process_info>{place}<pid>{pid}</pid><type>{kind}</type><process_name>{name}</process_name>"
        f"<used_memory>{mib} MiB</used_memory></process_info>"
        for pid, _, mib, kind, name in processes
    )


def _mig(folder: str, index: int) -> tuple[str, str]:
    """Return the XML for this GPU's MIG instances, and the XML for their processes."""
    devices = listing = ""
    for number, (own_index, each) in enumerate(_instances_of(folder, index)):
        place = f"<gpu_instance_id>{number + 1}</gpu_instance_id><compute_instance_id>0</compute_instance_id>"
        processes = read_processes(folder, own_index)
        memory = f"<total>{each[2]} MiB</total><used>{12 + sum(int(process[2]) for process in processes)} MiB</used>"
        devices += f"<mig_device><index>{number}</index>{place}<fb_memory_usage>{memory}</fb_memory_usage></mig_device>"
        listing += _listing(processes, place)
    if not devices:
        return "", ""
    return f"<mig_mode><current_mig>Enabled</current_mig></mig_mode><mig_devices>{devices}</mig_devices>", listing


def _xml(folder: str, index: int, gpu: list[str]) -> str:
    uuid, total, unlisted, fault, model = gpu
    model = model.replace("&", "&amp;").replace("<", "&lt;")
    processes = read_processes(folder, index)
    busy = any("C" in process[3] for process in processes)
    load = 97
    if os.path.exists(os.path.join(folder, "lively")):
        load = round(75 + 24 * math.sin(time.time() / 7 + ord(uuid[-1])))
    instances, on_instances = _mig(folder, index)
    action = {"reset": "Reset", "drain": "Drain and Reset", "ecc": "N/A"}.get(fault, "None")
    used = int(unlisted) + sum(int(process[2]) for process in processes)
    total, used_text = (f"{total} MiB", f"{used} MiB") if int(total) else ("N/A", "N/A")
    return f"""<gpu id="00000000:{index + 1:02X}:00.0">
<product_name>{model}</product_name><uuid>{uuid}</uuid><minor_number>{index}</minor_number>
{instances}<gpu_recovery_action>{action}</gpu_recovery_action>
<fb_memory_usage><total>{total}</total><reserved>480 MiB</reserved><used>{used_text}</used></fb_memory_usage>
<compute_mode>{"Exclusive_Process" if fault == "exclusive" else "Default"}</compute_mode>
<remapped_rows><remapped_row_pending>{"Yes" if fault == "remap" else "No"}</remapped_row_pending></remapped_rows>
<utilization><gpu_util>{load if busy else 0} %</gpu_util></utilization>
<ecc_errors><volatile>
<dram_uncorrectable>{int(fault in ("ecc", "contained", "drain"))}</dram_uncorrectable></volatile></ecc_errors>
<temperature><gpu_temp>{71 if busy else 33} C</gpu_temp></temperature>
<gpu_power_readings><power_draw>{312 if busy else 58}.00 W</power_draw>
<current_power_limit>400.00 W</current_power_limit></gpu_power_readings>
<processes>{_listing(processes)}{on_instances}</processes></gpu>
"""


def train(arguments: list[str]) -> int:
    """Hold memory on the visible GPUs, as CUDA would, for the seconds given (default 20)."""
    folder = folder_of_this_node()
    gpus = read_gpus(folder) + [[each[3], each[2]] for each in read_instances(folder)]
    uuids = [gpu[0] for gpu in gpus]
    visible = filter(None, os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(","))
    indexes = [uuids.index(device) if device in uuids else int(device) for device in visible]
    if not indexes:
        sys.exit("train.py: no GPU is visible")
    for index in indexes:
        add_process(folder, os.getpid(), index, int(os.environ.get("GPU_MEMORY_MIB", gpus[index][1])) * 3 // 5)
    print(f"training on {os.environ['HOSTNAME']}, simulated GPU {','.join(map(str, indexes))}", flush=True)
    steps = int(arguments[0]) if arguments else 20
    try:
        for step in range(1, steps + 1):
            time.sleep(1)
            print(f"step {step}/{steps}  loss {2.5 / step**0.5:.3f}", flush=True)
    except KeyboardInterrupt:
        print("interrupted")
        return 130
    return 0


if __name__ == "__main__":
    sys.exit((train if sys.argv[0].endswith("train.py") else nvidia_smi)(sys.argv[1:]))
