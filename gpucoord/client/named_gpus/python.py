"""Reads a Python file for where it sets CUDA_VISIBLE_DEVICES."""

import ast
import re
import warnings
from collections.abc import Iterator

from gpucoord.client.named_gpus.setting import FROM_THE_JOB, VARIABLE, GpuSetting, numbers_in, place

NO_GPU = ("", "-1")
PARSED_FLAGS = ("args", "opt", "opts", "FLAGS")
RUNS_A_SHELL = ("system", "run", "call", "Popen")
BRANCHES = (ast.If, ast.IfExp, ast.ExceptHandler, ast.match_case)
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def settings_in(text: str, name: str, is_imported: bool, commands: str) -> list[GpuSetting]:
    """`commands` is the shell text that runs the program, and may have its flags."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return list(_Module(ast.parse(text), is_imported, commands).settings(name))
    except (SyntaxError, ValueError, RecursionError, MemoryError):  # The job may have a newer Python than ours.
        return [GpuSetting(place(text.partition(VARIABLE)[0].count("\n") + 1, name), (), is_certain=False)]


class _Module:
    def __init__(self, tree: ast.Module, is_imported: bool, commands: str) -> None:
        self._nodes, self._is_imported, self._commands = list(ast.walk(tree)), is_imported, commands
        self._parents = {child: node for node in self._nodes for child in ast.iter_child_nodes(node)}

    def settings(self, name: str) -> Iterator[GpuSetting]:
        reads = any(map(self._is_read, self._nodes))
        for value in sorted(filter(None, map(self._value_set_by, self._nodes)), key=lambda value: value.lineno):
            blocks = [node for node in self._around(value) if isinstance(node, (*BRANCHES, *FUNCTIONS))]
            if _literal(value) in NO_GPU or re.search(FROM_THE_JOB, ast.unparse(value)):
                continue
            if self._is_imported and any(map(_is_main_block, blocks)):
                continue
            if reads and (blocks or _literal(value) is None):
                continue  # This code chooses among the GPUs that it was given, or only gives a default.
            yield GpuSetting(place(value.lineno, name), self._numbers(value), all(map(self._is_sure_to_run, blocks)))

    def _value_set_by(self, node: ast.AST) -> ast.expr | None:
        match node:
            case ast.Assign(targets=[*_, ast.Subscript(slice=key)], value=value) if _literal(key) == VARIABLE:
                return value
            case ast.Call(args=[key, value]) if _called(node) == "putenv" and _literal(key) == VARIABLE:
                return value
            case ast.keyword(arg=name, value=value) if name == VARIABLE:
                return value
            case ast.Dict(keys=keys, values=values) if VARIABLE in (names := list(map(_literal, keys))):
                value = values[names.index(VARIABLE)]
                is_no_report = _literal(value) is not None or "env" in ast.unparse(self._parents[node])
                return value if is_no_report else None
            case ast.Call(args=[command, *_]) if _called(node) in RUNS_A_SHELL:
                if found := re.search(rf"{VARIABLE}=([0-9,]+|[{{%]\S*)", ast.unparse(command)):
                    value = ast.Constant(found[1]) if numbers_in(found[1]) else ast.Name(found[1])
                    self._parents[value] = node
                    return ast.copy_location(value, command)
        return None

    def _is_read(self, node: ast.AST) -> bool:
        """Return whether this asks for the variable, and not only to print it."""
        match node:
            case ast.Subscript(slice=key, ctx=ast.Load()) | ast.Compare(left=key):
                pass
            case ast.Call(args=[key, *_]) if _called(node) in ("get", "getenv"):
                pass
            case _:
                return False
        calls = (ast.unparse(each.func) for each in self._around(node) if isinstance(each, ast.Call))
        return _literal(key) == VARIABLE and not any("print" in call or "log" in call for call in calls)

    def _around(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self._parents:
            yield (node := self._parents[node])

    def _is_sure_to_run(self, block: ast.AST) -> bool:
        if not isinstance(block, FUNCTIONS):
            return _is_main_block(block)
        is_method = isinstance(self._parents[block], ast.ClassDef)
        is_used = any(isinstance(node, ast.Name) and node.id == block.name for node in self._nodes)
        return not self._is_imported and (is_used or is_method or bool(block.decorator_list))

    def _numbers(self, value: ast.expr) -> tuple[int, ...]:
        """Return the numbers in a literal, in a constant such as `GPU`, or in a flag such as `args.gpu`."""
        match value:
            case ast.Call(func=ast.Name("str"), args=[inner]):
                return self._numbers(inner)
            case ast.Name(name):
                return numbers_in(self._constant(name) or "")
            case ast.Attribute(ast.Name(holder), name) if holder in PARSED_FLAGS:
                return numbers_in(",".join(self._values_of_flag(name)))
        return numbers_in(_literal(value) or "")

    def _constant(self, name: str) -> str | None:
        """Return the literal of a name that is given a value only once."""
        match [self._parents[node] for node in self._nodes if _name_given_a_value(node) == name]:
            case [ast.Assign(value=value)]:
                return _literal(value)
        return None

    def _values_of_flag(self, name: str) -> list[str]:
        if any(_name_given_a_value(node) == f".{name}" for node in self._nodes):
            return []
        flag = "--" + name.replace("_", "[-_]")
        if f"--{name[0]}" in self._commands:  # A flag can be given in short, so its default may not hold.
            return [value.strip("\"'") for value in re.findall(rf"{flag}[ =]+([^\s;&]+)", self._commands)]
        for node in self._nodes:
            match node:
                case ast.Call(args=[only]) if _called(node) == "add_argument":
                    if re.fullmatch(flag, _literal(only) or ""):
                        return [_literal(each.value) or "" for each in node.keywords if each.arg == "default"]
        return []


def _literal(node: ast.AST | None) -> str | None:
    match node:
        case ast.Constant(str() | int() as value):
            return str(value)
        case ast.Call(func=ast.Name("str"), args=[inner]):
            return _literal(inner)
    return None


def _called(call: ast.Call) -> str:
    return call.func.attr if isinstance(call.func, ast.Attribute) else getattr(call.func, "id", "")


def _name_given_a_value(node: ast.AST) -> str | None:
    """The name of an attribute has a dot in front."""
    match node:
        case ast.Name(name, ast.Store()) | ast.arg(name):
            return name
        case ast.Attribute(_, name, ast.Store()):
            return f".{name}"
    return None


def _is_main_block(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and ast.unparse(node.test).startswith("__name__ ==")
