"""Keeping the coordinator small: it loads no optional part of a library, and gives free memory back to the system."""

import contextlib
import gc
import importlib
import importlib.util
import sys

from gpucoord.node_programs.common import procs

UNUSED = (
    "ssl",  # asyncio would load it. Only the short processes of hooks, and that of the Slack app, use TLS.
    "asyncssh.crypto.x509",  # OpenSSH has no X.509 certificates.
    "asyncssh.crypto.umac",  # OpenSSH also offers HMAC, and a link prefers a cipher that needs neither.
)
# cryptography has its own OpenSSL, and hashlib would load a second one. Without this module, it uses Python's own code.
SECOND_OPENSSL = "_hashlib"


def import_lightly(module: str) -> None:
    """Import the module as if the unused parts were not installed. A later import of such a part still works."""
    has_own_hashes = importlib.util.find_spec("_sha1") is not None  # Red Hat builds Python without them.
    hidden = [name for name in (*UNUSED, *[SECOND_OPENSSL] * has_own_hashes) if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]  # None makes an import fail.
    gc.disable()  # Nearly all that an import makes stays in use, so collecting it only costs time.
    try:
        # If a newer library needs one of the parts, the caller's own import loads the module with them.
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    finally:
        for name in hidden:
            del sys.modules[name]
        gc.freeze()
        gc.enable()


def give_back_unused() -> None:
    """glibc keeps what a busy moment has needed, unless it is asked. Other C libraries lack this call."""
    if trim := getattr(procs.libc(), "malloc_trim", None):
        trim(0)
