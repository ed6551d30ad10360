"""Change values in the text of a YAML file, preserving its comments, key order and style."""

import io
import re
from collections.abc import Mapping
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.util import load_yaml_guess_indent

from spudsort.config.yaml_loader import normalize_key

COMMENT_PATTERN = re.compile(r"(?:^|(?<=\s))#.*")


def apply_yaml_changes(text: str, changes: Mapping[str, Any]) -> str:
    """Return `text` with `changes` applied.

    `changes` is nested like the document. A value of None deletes its key. A list of mappings is merged item by item.
    """
    yaml = YAML()
    yaml.preserve_quotes = True
    yaml.width = 4096
    root, sequence_indent, dash_offset = load_yaml_guess_indent(text, yaml=yaml)
    section_match = re.search(r"^\w.*:\s*(#.*)?\n(?:\s*#.*\n|\s*\n)*( +)\w", text, re.MULTILINE)
    dash_offset = 2 if dash_offset is None else dash_offset
    yaml.indent(
        mapping=len(section_match[2]) if section_match else 2,
        sequence=max(sequence_indent or 0, dash_offset + 2),
        offset=dash_offset,
    )
    output = io.StringIO()
    yaml.dump(_merge_node(root, changes, is_list_item=False), output)
    return _restore_comments(text, output.getvalue())


def _merge_node(node: Any, change: Any, *, is_list_item: bool) -> Any:
    if isinstance(change, Mapping):
        if not isinstance(node, CommentedMap):
            node = CommentedMap()
            if is_list_item:
                node.fa.set_flow_style()
        for name, value in change.items():
            key = next((key for key in node if normalize_key(str(key)) == name), name)
            if value is not None:
                if (merged := _merge_node(node.get(key), value, is_list_item=False)) is not node.get(key):
                    node[key] = merged
            elif key in node:
                del node[key]
        return node
    if not isinstance(change, list | tuple):
        change = int(change) if isinstance(change, float) and change.is_integer() else change
        return node if node == change else change
    if change and isinstance(change[0], Mapping | list | tuple):
        items = node if isinstance(node, CommentedSeq) else CommentedSeq()
        del items[len(change) :]
        _inline_inherited_values(items, {name for value in change if isinstance(value, Mapping) for name in value})
        for index, value in enumerate(change):
            if index < len(items):
                items[index] = _merge_node(items[index], value, is_list_item=True)
            else:
                items.append(_merge_node(None, value, is_list_item=True))
        return items
    scalars = CommentedSeq(_merge_node(None, value, is_list_item=True) for value in change)
    scalars.fa.set_flow_style()
    return node if node == scalars else scalars


def _inline_inherited_values(items: CommentedSeq, names: set[str]) -> None:
    """Copy the values of `names` into each item with a merge key, so that a change to its anchor does not affect it."""
    for item in items:
        if isinstance(item, CommentedMap) and item.merge:
            item.update({key: value for key, value in item.items() if normalize_key(str(key)) in names})


def _restore_comments(old_text: str, new_text: str) -> str:
    """Reinsert the comments of `old_text` that are missing from `new_text`, each before the next top-level key.

    ruamel.yaml deletes a comment with the preceding value, even if the comment describes the following one.
    """
    old_lines = old_text.splitlines()
    new_lines = new_text.splitlines()
    preserved_comments = {comment.rstrip() for comment in COMMENT_PATTERN.findall(new_text)}
    for old_index, old_line in enumerate(old_lines):
        if (match := COMMENT_PATTERN.search(old_line)) and match[0].rstrip() not in preserved_comments:
            next_keys = (line.partition(":")[0] + ":" for line in old_lines[old_index + 1 :] if line[:1].isalpha())
            indices = (index for key in next_keys for index, line in enumerate(new_lines) if line.startswith(key))
            new_lines.insert(next(indices, len(new_lines)), match[0].rstrip())
    return "\n".join(new_lines) + "\n"
