"""Load a YAML file into a pydantic model, with a line number in every error message.

Scalars stay strings until pydantic parses them. YAML's implicit typing would read `pin: 011` as 9 and `pin: on` as 1.
"""

import difflib
import re
import typing
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from spudsort.errors import InputError
from spudsort.files import read_text

MAX_YAML_BYTES = 128_000
MAX_VALUE_COUNT = 20_000  # after aliases are expanded
MAX_NESTING_DEPTH = 12
MAX_REPORTED_ERRORS = 8
MIN_NAME_SIMILARITY = 0.75
REQUIREMENTS_BY_ERROR_TYPE = {
    "model_type": "It should be a mapping of 'key: value' settings",
    "tuple_type": "It should be a list, such as [0, 37.5]",
    "float_parsing": "It should be a number, with a decimal point instead of a comma and no unit",
    "int_parsing": "It should be an integer",
}

KeyPath = tuple[str | int, ...]
ConfigErrors = Iterator[tuple[KeyPath, str]]  # each message continues a sentence that starts with the key path
SchemaT = TypeVar("SchemaT", bound=BaseModel)


class YamlDocument:
    """The parsed YAML file at `path`, with the line number of each key. Raises InputError if it cannot be parsed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._line_numbers: dict[KeyPath, int] = {}
        self._value_count = 0
        self._nesting_error = InputError(
            f"{path}: is nested more than {MAX_NESTING_DEPTH} levels deep. Check that it is the right file."
        )
        text = read_text(path, MAX_YAML_BYTES)
        try:
            root = yaml.compose(normalize_whitespace(text), yaml.SafeLoader)
        except yaml.MarkedYAMLError as error:
            line_number = error.problem_mark.line + 1 if error.problem_mark else 1
            remedy = "Check its brackets, colons and indentation."
            if any(line.startswith("\t") for line in text.splitlines()[max(line_number - 2, 0) : line_number]):
                remedy = "Tabs and spaces are mixed there. Indent with spaces."
            raise InputError(f"{path}, line {line_number}: is not valid YAML ({error.problem}). {remedy}") from error
        except yaml.YAMLError as error:
            raise InputError(f"{path}: contains non-printable characters. Save it as UTF-8 text.") from error
        except RecursionError:
            raise self._nesting_error from None
        if not isinstance(root, yaml.MappingNode):
            raise InputError(f"{path}: contains no settings. Write them as 'key: value' lines.")
        # A section whose lines are all commented out is null, and is treated as absent.
        self._data = {key: value for key, value in self._convert_node(root, ()).items() if value is not None}

    def get_value(self, key_path: tuple[str, ...]) -> object:
        """Return the unvalidated value at `key_path`, or None if it is absent."""
        value: object = self._data
        for key in key_path:
            value = value.get(key) if isinstance(value, dict) else None
        return value

    def validate_schema(self, schema: type[SchemaT]) -> SchemaT:
        """Return the document as an instance of `schema`, or raise InputError with one line per error."""
        try:
            return schema.model_validate(self._data)
        except ValidationError as error:
            details = error.errors()
            # pydantic also reports a list with invalid items as too short, so only the innermost errors are shown.
            key_paths = [detail["loc"] for detail in details[:50]]
            causes = [detail for detail in details if not _has_descendant(detail["loc"], key_paths)]
            causes.sort(key=lambda detail: detail["type"] != "extra_forbidden")
            messages = [
                self.format_error(detail["loc"], _describe_validation_error(detail, schema))
                for detail in causes[:MAX_REPORTED_ERRORS]
            ]
            raise InputError("\n".join(messages)) from error

    def raise_on_errors(self, errors: ConfigErrors) -> None:
        """Raise InputError with the first `MAX_REPORTED_ERRORS` of `errors`, if there are any."""
        if messages := [self.format_error(*error) for error in errors]:
            raise InputError("\n".join(messages[:MAX_REPORTED_ERRORS]))

    def format_error(self, key_path: KeyPath, message: str) -> str:
        """Prefix `message` with the file, the line number and `key_path`. An absent key gets its parent's line."""
        key_name = format_key_path(key_path)
        while key_path and key_path not in self._line_numbers:
            key_path = key_path[:-1]
        return f"{self.path}, line {self._line_numbers.get(key_path, 1)}: {key_name} {message}"

    def _convert_node(self, node: yaml.Node, key_path: KeyPath) -> Any:
        self._value_count += 1
        self._line_numbers.setdefault(key_path, node.start_mark.line + 1)
        if len(key_path) > MAX_NESTING_DEPTH:
            raise self._nesting_error
        if self._value_count > MAX_VALUE_COUNT:
            raise InputError(
                f"{self.path}: contains more than {MAX_VALUE_COUNT:,} values. Check that it is the right file."
            )
        if isinstance(node, yaml.SequenceNode):
            return [self._convert_node(item, (*key_path, index)) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return self._convert_mapping(node, key_path)
        return None if node.tag.endswith(":null") else node.value

    def _convert_mapping(self, node: yaml.MappingNode, key_path: KeyPath) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for key_node, value_node in node.value:
            key = normalize_key(key_node.value) if isinstance(key_node, yaml.ScalarNode) else "?"
            self._line_numbers[(*key_path, key)] = key_node.start_mark.line + 1
            if key in mapping:
                raise InputError(self.format_error((*key_path, key), "is a duplicate key. Remove one."))
            mapping[key] = self._convert_node(value_node, (*key_path, key))
        if isinstance(mapping.get("<<"), dict):  # YAML's merge key, with which ejectors can reuse settings
            mapping = mapping.pop("<<") | mapping
        return mapping


def normalize_whitespace(text: str) -> str:
    """Convert line endings to LF, and tabs and no-break spaces (as pasted from a web page) to spaces."""
    return re.sub(r"\r\n?", "\n", text).replace("\N{NO-BREAK SPACE}", " ").expandtabs(4)


def normalize_key(key: str) -> str:
    """Convert `key` to lower case, with underscores for spaces and hyphens."""
    return re.sub(r"[ -]+", "_", key.strip().lower())


def format_key_path(key_path: KeyPath) -> str:
    """Format `("ejectors", 0, "pin")` as `ejectors[0].pin`."""
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in key_path).lstrip(".")


def find_similar_names(name: str, known_names: Iterable[str]) -> list[str]:
    """Return the `known_names` of which `name` is most likely a misspelling or an abbreviation; empty if none is."""
    similarities = {known_name: _compute_similarity(name, known_name) for known_name in known_names}
    threshold = max([MIN_NAME_SIMILARITY, *similarities.values()])
    return [known_name for known_name, similarity in similarities.items() if similarity >= threshold]


def _compute_similarity(name: str, known_name: str) -> float:
    """Compare only the words that differ, so that a common suffix such as `_pin` or `_mm` does not count."""
    words = name.split("_")
    known_words = known_name.split("_")
    remainder = "".join(word for word in words if word not in known_words)
    known_remainder = "".join(word for word in known_words if word not in words)
    if not remainder:
        return 1
    similarity = difflib.SequenceMatcher(None, remainder, known_remainder).ratio()
    if sorted(remainder) == sorted(known_remainder):  # transposed letters, which score low in a short word
        return max(similarity, MIN_NAME_SIMILARITY)
    return similarity


def _has_descendant(parent_path: KeyPath, key_paths: Iterable[KeyPath]) -> bool:
    return any(key_path[: len(parent_path)] == parent_path != key_path for key_path in key_paths)


def _describe_validation_error(detail: Any, schema: type[BaseModel]) -> str:
    """Return the message for `detail`, an item of pydantic's `ValidationError.errors()`."""
    key_path = detail["loc"]
    value = detail["input"]
    if detail["type"] == "extra_forbidden":
        known_keys = _list_known_keys(schema, key_path[:-1])
        similar_keys = find_similar_names(key_path[-1], known_keys)
        return "is not a known key. " + (
            f"Did you mean {' or '.join(similar_keys)}?" if similar_keys else f"Use one of: {', '.join(known_keys)}."
        )
    if detail["type"] == "missing":
        return "is missing. Add it."
    requirement = REQUIREMENTS_BY_ERROR_TYPE.get(
        detail["type"],
        detail["msg"].replace("Input", "It").replace("Tuple", "The list").replace(" after validation", ""),
    )
    value_text = repr(value[:40]) if isinstance(value, str) else "empty" if value is None else "invalid"
    return f"is {value_text}. {requirement}."


def _list_known_keys(schema: type[BaseModel], key_path: KeyPath) -> list[str]:
    for key in key_path:
        if isinstance(key, str):
            annotation = schema.model_fields[key].annotation
            options = (annotation, *typing.get_args(annotation))
            schema = next(option for option in options if hasattr(option, "model_fields"))  # type: ignore[assignment]
    return list(schema.model_fields)
