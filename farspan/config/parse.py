"""YAML without the traps of its 1.1 rules, which read 3:1 as 181 and 0100 as 64, and let a repeated key pass."""

import re
from typing import IO, Any

import yaml

MAX_VALUES, MAX_DEPTH = 100_000, 32  # in one file, with its aliases spelt out
TOO_DEEP = f"it is nested over {MAX_DEPTH} levels deep"


def _children(node: yaml.Node) -> list[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return [child for pair in node.value for child in pair]
    return node.value if isinstance(node, yaml.SequenceNode) else []


class _Loader(yaml.SafeLoader):
    def construct_document(self, node: yaml.Node) -> Any:
        """Nine lines of aliases can stand for a billion values, so they are counted before any is made."""
        level, values = [node], 1
        for _ in range(MAX_DEPTH):
            parents, level = level, []
            for parent in parents:
                children = _children(parent)
                level += children
                values += len(children)
                if values > MAX_VALUES:
                    raise yaml.YAMLError(f"it holds over {MAX_VALUES:,} values, with its aliases spelt out")
        if level:
            raise yaml.YAMLError(TOO_DEEP)
        return super().construct_document(node)

    def number(self, node: yaml.ScalarNode) -> int | float | str:
        text = node.value.replace("_", "")
        if ":" in text:
            return str(node.value)
        return int(text) if re.fullmatch(r"[-+]?\d+", text) else self.construct_yaml_float(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"duplicate key {key.value}", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver(
    "!number", re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?$"), list("-+.0123456789")
)
for _tag in ("!number", "tag:yaml.org,2002:int", "tag:yaml.org,2002:float"):
    _Loader.add_constructor(_tag, _Loader.number)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def parse(source: str | IO[bytes]) -> Any:
    """Given bytes, YAML reads the byte-order mark itself.

    >>> parse("[3:1, 0100, 1e-3, 16_384, 2027-01-01, null]")
    ['3:1', 100, 0.001, 16384, '2027-01-01', None]
    """
    try:
        return yaml.load(source, _Loader)
    except RecursionError:
        raise yaml.YAMLError(TOO_DEEP) from None
