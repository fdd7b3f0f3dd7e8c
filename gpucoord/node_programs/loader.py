"""The start of every bundle. It imports a program from the sources that follow, and runs it.

A Python that is too old must get as far as the version check, so this file uses only old syntax.
"""

import __future__

import importlib.machinery
import marshal
import os
import sys
import types

PACKAGE = "gpucoord.node_programs"
READY = b"\n@gpucoord ready\n"  # anything that the account's start-up files print comes before this line


class SourceImporter:
    def __init__(self, sources: "dict[str, str]") -> None:
        self.packages = {name.rpartition(".")[0] for name in sources} | {PACKAGE, "gpucoord"}
        self.sources = dict(sources, **dict.fromkeys(self.packages, ""))
        self.compiled = {}  # type: dict[str, types.CodeType]
        self.flags = __future__.annotations.compiler_flag  # Python 3.8 cannot evaluate `list[str]`

    def find_spec(self, name: str, path: object, target: object = None) -> "importlib.machinery.ModuleSpec | None":
        if name not in self.sources:
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=name in self.packages)  # type: ignore[arg-type]

    def create_module(self, spec: object) -> None:
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        name, source = module.__name__, self.sources.pop(module.__name__)
        code = self.compiled.pop(name, None)
        exec(code or compile(source, name, "exec", self.flags), vars(module))

    def use_cache(self, name: str) -> None:
        """Load or save the compiled code, because compiling takes half of a job's start."""
        # The supervisor is installed in this folder, so only nodes that have run a job get a cache.
        path = os.path.join(_module("common.host").state_dir(), "lib", name + "." + sys.implementation.cache_tag)
        try:
            with open(path, "rb") as file:
                self.compiled = marshal.loads(file.read())
        except (OSError, EOFError, ValueError, TypeError):
            self.compiled = {name: compile(source, name, "exec", self.flags) for name, source in self.sources.items()}
            try:  # noqa: SIM105
                _module("common.files").write(path, marshal.dumps(self.compiled))
            except OSError:
                pass


def _module(name: str) -> types.ModuleType:
    return importlib.import_module(PACKAGE + "." + name)


def launch(
    sources: "dict[str, str]", program: str, args: "dict[str, object]", on_channel: bool, cache: "str | None"
) -> None:
    if sys.hexversion < 0x03080000:
        version = sys.version.split()[0]
        sys.stderr.write("its python3 is " + version + ": set `python` for this node to a 3.8 or later\n")
        sys.exit(126)  # a shell gives the same code for a program that it cannot run
    importer = SourceImporter(sources)
    sys.meta_path.insert(0, importer)
    if cache:
        importer.use_cache(cache)
    elif PACKAGE + ".common.compile_in_child" in sources:  # These programs run for as long as their coordinator.
        importer.compiled = _module("common.compile_in_child").compile_in_child(importer.sources, importer.flags)
    main = _module(program).main
    if on_channel:
        os.write(1, READY)
    main(**args)
    os._exit(0)  # do not wait for threads, because one may be stuck in the GPU driver
