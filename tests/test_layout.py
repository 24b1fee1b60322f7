import ast
from collections import Counter
from pathlib import Path

import surefoot


def test_no_class_name_is_used_twice():
    """But that each plugin is `Surefoot`, which is what its users type."""
    trees = (ast.parse(path.read_text("utf-8")) for path in Path(surefoot.__file__).parent.rglob("*.py"))
    names = Counter(node.name for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == ["Surefoot"]
