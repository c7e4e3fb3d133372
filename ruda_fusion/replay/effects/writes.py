"""The steps that change older objects as the call has, in the order of its first writes.

No Python of the program's runs between two of them, so each place gets only its last value.
"""

import warnings
from typing import Any

from torch import Tensor

from ruda_fusion.replay.effects.objects import ObjectBuilder
from ruda_fusion.replay.effects.script import ScriptWriter
from ruda_fusion.replay.guards.program import MISSING
from ruda_fusion.replay.recording.graph import Uncapturable
from ruda_fusion.replay.sizes.marks import Marks
from ruda_fusion.replay.watching.calls import Calls
from ruda_fusion.replay.watching.containers import APPENDED, REWRITTEN, items_of
from ruda_fusion.replay.watching.kinds import ATOMS, container_of, field_of
from ruda_fusion.replay.watching.state import Older


def write_effects(calls: Calls, script: ScriptWriter, builder: ObjectBuilder) -> None:
    calls.containers.check_unchanged()
    for arguments in calls.warnings:
        script.call(warnings.warn_explicit, *map(script.constant, arguments))
    marks = calls.state.marks
    for older in calls.containers.written:
        _write_container(older, marks, script, builder)
    for older in calls.attributes.written:
        for name in older.fields:
            value = field_of(older.value, name)
            if _varies(value, older.varying_fields.get(name), marks) or not _is_same(
                value, older.parts, name
            ):
                given = map(builder.build, (older.value, name, value))
                script.call(_delete_field if value is MISSING else object.__setattr__, *given)
    for variable, before in calls.variables.items():
        if (value := variable.get(MISSING)) is not before:
            if value is MISSING:
                raise Uncapturable(f"it resets the context variable {variable.name}")
            script.call(type(variable).set, builder.build(variable), builder.build(value))


def lasting_change(calls: Calls) -> str | None:
    """What the call changes that a later one would read, in words, or None if there is nothing."""
    for older in calls.containers.written:
        is_mapping = isinstance(older.value, dict)
        keys = older.items if REWRITTEN in older.written else older.items.keys() & older.written
        now = ((key, dict.get(older.value, key, MISSING)) for key in keys if is_mapping)
        has_other_items = older.is_read and [*map(id, items_of(older.value))] != [
            *map(id, older.entry)
        ]
        if has_other_items or not all(_is_same(value, older.items, key) for key, value in now):
            return "it changes Python state that it reads"
    for older in calls.attributes.written:
        for name in older.fields:
            value = field_of(older.value, name)
            if (
                isinstance(older.value, Tensor)
                and value is not None
                and older.parts.get(name) is not value
            ):
                return "it leaves gradients behind; end the step with zero_grad()"
            if name in older.parts and not _is_same(value, older.parts, name):
                return "it changes Python state that it reads"
    return None


def _is_same(value: Any, read: dict[Any, Any], key: Any) -> bool:
    """Whether a guard has shown the place to have this value already."""
    if key not in read:
        return False
    before = read[key]
    return value is before or (
        type(value) is type(before) and type(value) in ATOMS and repr(value) == repr(before)
    )


def _varies(value: Any, before: Any, marks: Marks) -> bool:
    """Whether the value and what was there before may differ at other values of the symbols."""
    return value is not before and (marks.has(value) or marks.has(before))


def _write_container(
    older: Older, marks: Marks, script: ScriptWriter, builder: ObjectBuilder
) -> None:
    container, base = older.value, container_of(type(older.value))
    handle = builder.build(container)
    if REWRITTEN in older.written:
        script.call(base.clear, handle)
        builder.fill(container, handle)
    elif APPENDED in older.written:
        script.call(list.extend, handle, builder.sequence(items_of(container)[len(older.entry) :]))
    else:
        for key, was_removed in older.written.items():
            value = dict.get(container, key, MISSING)
            if was_removed:
                script.call(base.pop, handle, builder.build(key), builder.build(None))
            may_differ = was_removed or _varies(value, older.varying.get(key), marks)
            if value is not MISSING and (may_differ or not _is_same(value, older.items, key)):
                script.call(base.__setitem__, handle, builder.build(key), builder.build(value))


def _delete_field(owner: Any, name: str, _: Any) -> None:
    if field_of(owner, name) is not MISSING:
        object.__delattr__(owner, name)
