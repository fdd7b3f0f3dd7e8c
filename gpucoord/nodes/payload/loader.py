"""The start of every bundle: runs a program from the sources that follow it, writing nothing to disk.

An old Python must get as far as the version check, so this file keeps to old syntax.
"""

import importlib.machinery
import os
import sys
import types

PACKAGE = "gpucoord_node"
READY = b"\n@gpucoord ready\n"  # whatever the account's start-up files printed comes before this


class SourceImporter:
    def __init__(self, sources: "dict[str, str]") -> None:
        self.sources = sources

    def find_spec(self, name: str, path: object, target: object = None) -> "importlib.machinery.ModuleSpec | None":
        if name not in self.sources:
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=name == PACKAGE)  # type: ignore[arg-type]

    def create_module(self, spec: object) -> None:
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        exec(compile(self.sources.pop(module.__name__), module.__name__, "exec"), vars(module))


def launch(sources: "dict[str, str]", program: str, args: "dict[str, object]", on_channel: bool) -> None:
    if sys.hexversion < 0x03080000:
        sys.exit("its python3 is " + sys.version.split()[0] + ": set `python` for this node to a 3.8 or later")
    sys.meta_path.insert(0, SourceImporter(sources))
    main = importlib.import_module(PACKAGE + "." + program).main
    if on_channel:
        os.write(1, READY)
    main(**args)
    os._exit(0)  # without waiting for threads, one of which may be stuck in the driver
