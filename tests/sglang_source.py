"""What SGLang's source declares, for checking requests to an engine that needs a GPU to run."""

import ast
import os
from pathlib import Path

import pytest


def entrypoints():
    """That folder, and the fields of each class of its protocol. Skips the test if the source is not named."""
    if "SUREFOOT_TEST_SGLANG" not in os.environ:
        pytest.skip("set SUREFOOT_TEST_SGLANG to the sglang package's folder")
    source = Path(os.environ["SUREFOOT_TEST_SGLANG"]) / "srt" / "entrypoints"
    return source, {
        node.name: {field.target.id for field in node.body if isinstance(field, ast.AnnAssign)}
        for node in ast.parse((source / "openai" / "protocol.py").read_text("utf-8")).body
        if isinstance(node, ast.ClassDef)
    }
