#!/usr/bin/env python3
"""A pandoc filter that shows each signature as its source has it.

nbdev spells out every type alias, and loses the comments beside a dataclass's fields.
"""

import ast
import json
import re
import sys
from pathlib import Path
from textwrap import dedent

import doctorai

ROOT = Path(doctorai.__file__).parents[1]


def as_written(module: str, name: str) -> str | None:
    "A function's header, or a class's with its fields and constructor. None if `**options` would hide the options."
    text = (ROOT / module).read_text("utf-8")
    node, lines = ast.parse(text), text.splitlines()
    for part in name.split("."):
        node = next((each for each in node.body if getattr(each, "name", None) == part), None)
        if node is None:
            return None
    shown = [node]
    if isinstance(node, ast.ClassDef):
        shown += [each for each in node.body if isinstance(each, ast.AnnAssign)]
        constructors = [each for each in node.body if getattr(each, "name", None) == "__init__"]
        shown = [node, *constructors] if constructors else shown
    if any(isinstance(each, ast.FunctionDef) and each.args.kwarg for each in shown):
        return None
    ends = [each.end_lineno if isinstance(each, ast.AnnAssign) else each.body[0].lineno - 1 for each in shown]
    parts = ["\n".join(lines[each.lineno - 1 : end]) for each, end in zip(shown, ends, strict=True)]
    return dedent("\n".join(parts))


def rewrite(tree: object) -> None:
    "nbdev writes a link to the source, a heading with the name, and the signature, one after another."
    if isinstance(tree, dict):
        rewrite(tree.get("c"))
    elif isinstance(tree, list):
        kinds = [each.get("t") if isinstance(each, dict) else None for each in tree]
        for start in range(len(tree)):
            if kinds[start : start + 3] == ["Para", "Header", "CodeBlock"]:
                link, heading, code = (each["c"] for each in tree[start : start + 3])
                if module := re.search(r"/blob/\w+/(doctorai/[\w/]+\.py)", json.dumps(link)):
                    short = re.sub(r"(?<![\w.])(?:__main__|collections\.abc|doctorai[\w.]*)\.(?=[A-Z])", "", code[1])
                    code[1] = as_written(module[1], heading[2][0]["c"]) or short
            rewrite(tree[start])


if __name__ == "__main__":
    document = json.load(sys.stdin.buffer)
    rewrite(document["blocks"])
    json.dump(document, sys.stdout)
