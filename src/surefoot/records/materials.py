"""What a problem brings besides its question: messages, tools, a schema or tests. Faults are ValueErrors."""

import ast
import json
import re
from typing import Any

from surefoot.errors import require_extra
from surefoot.records.cells import as_text, decoded, is_blank


def messages_of(value: Any) -> list[dict[str, Any]]:
    if not (isinstance(value, list) and all(isinstance(each, dict) and "role" in each for each in value)):
        raise ValueError("'messages' must be a list of objects with 'role' and 'content'")
    asked = [each.get("content") for each in value if each["role"] == "user"]
    if not (asked and all(isinstance(each, str) and each.strip() for each in asked)):
        raise ValueError("the messages must have a user's turn, and each of those must be text")
    if value[-1]["role"] == "assistant":
        raise ValueError("the messages end with the assistant's turn, so move that to 'answer'")
    return value


def tools_of(value: Any) -> tuple[dict[str, Any], ...]:
    """In the form of OpenAI's chat API."""
    tools = []
    for each in value if isinstance(value := decoded(value), list) and value else [None]:
        function = each.get("function", each) if isinstance(each, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise ValueError("'tools' must be a list of functions, each with a 'name'")
        named = {"parameters" if k == "input_schema" else k: v for k, v in function.items() if k != "type"}
        tools.append({"type": "function", "function": named})
    return tuple(tools)


def schema_of(value: Any) -> dict[str, Any]:
    require_extra("Checking JSON", "eval", "jsonschema")
    from jsonschema import SchemaError, validators

    if not isinstance(schema := decoded(value), dict):
        raise ValueError("the schema must be a JSON object")
    if isinstance(schema.get("schema"), dict):  # with its name, as in a request
        schema = schema["schema"]
    try:
        validators.validator_for(schema).check_schema(schema)
    except SchemaError as error:
        raise ValueError(f"the schema is not valid ({error.message[:100]})") from error
    fits(None, schema)
    return dict(schema)


def fits(value: Any, schema: dict[str, Any]) -> bool:
    from jsonschema import validators
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    try:  # with an empty registry, no $ref is fetched
        return bool(validators.validator_for(schema)(schema, registry=Registry()).is_valid(value))
    except Unresolvable as error:
        raise ValueError(f"the schema refers to {error.ref[:100]}, which it doesn't hold") from error


def json_answer(value: Any, schema: Any) -> str:
    if isinstance(value := decoded(value), str):
        try:
            value = json.loads(value)
        except ValueError:
            if not schema:
                raise ValueError("the answer is not valid JSON") from None
    if schema and not fits(value, schema_of(schema)):
        raise ValueError("the answer doesn't fit the schema")
    return json.dumps(value, ensure_ascii=False, default=str)


def tests_of(fields: dict[str, Any], column: str, question: Any) -> dict[str, str]:
    given = decoded(fields.get(column))
    setup = [decoded(fields[name]) for name in ("testimports", "testsetupcode") if not is_blank(fields.get(name))]
    tests = "\n".join(str(line) for each in (*setup, given) for line in (each if isinstance(each, list) else [each]))
    entry = "" if is_blank(fields.get("entrypoint")) else as_text(fields["entrypoint"])
    try:
        ast.parse(tests)
    except SyntaxError as error:
        raise ValueError(f"the tests are not Python ({error.msg}, in their line {error.lineno})") from error
    if "assert" not in tests:
        raise ValueError("the tests assert nothing")
    if re.search(r"(?m)^def check\(", tests) and len(re.findall(r"\bcheck\(", tests)) == 1:
        if not entry:
            raise ValueError("the tests define check(), so an 'entry_point' must name the function to give it")
        tests += f"\ncheck({entry})\n"
    try:
        starter = question if entry and isinstance(question, str) and ast.parse(question) else ""
    except SyntaxError:
        starter = ""
    return {"tests": tests, "entry_point": entry, "starter": starter}
