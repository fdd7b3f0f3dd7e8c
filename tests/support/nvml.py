import subprocess
from pathlib import Path


def build_nvml(folder):
    """Compile the stand-in for NVML into a folder for $LD_LIBRARY_PATH, where every account can read it."""
    source = Path(__file__).with_name("libnvidia-ml.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-O1", "-o", Path(folder, "libnvidia-ml.so.1"), source], check=True)
    subprocess.run(["chmod", "-R", "a+rX", folder], check=True)
    return str(folder)
