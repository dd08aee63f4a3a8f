"""Every public name, signature, command and flag of release 0.1.0 still works. More may come."""

import json
from pathlib import Path

import pytest

from metalrnn._tools.cli import main
from tests.released import interface

FILES = Path(__file__).parent / "files"
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")


def breaks(old, new):
    """The ways in which a call that suited the old parameters can fail, or mean something else."""
    if old is None or new is None:
        return [] if old is None else ["it cannot be called"]
    if old and all(name.startswith("_") for name, _, _ in old):  # only the library makes these
        return []
    found, matched = [], []
    for place, (name, kind, default) in enumerate(old):
        if kind in VARIADIC:
            same = [p for p in new if p[1] == kind]
        elif kind == "POSITIONAL_ONLY":
            same = [p for p in new[place : place + 1] if p[1] in POSITIONAL]
        elif kind == "POSITIONAL_OR_KEYWORD":
            same = [p for p in new[place : place + 1] if p[:2] == [name, kind]]
        else:
            same = [p for p in new if p[0] == name and "KEYWORD" in p[1]]
        matched += same
        if not same:
            found.append(f"{name} is gone or has moved")
        elif default not in (None, same[0][2]):
            found.append(f"{name} has another default")
    added = [p for p in new if p not in matched and p[1] not in VARIADIC]
    return found + [f"{name} is new and required" for name, _, default in added if default is None]


def test_every_name_is_there_and_takes_the_same_calls():
    released, now = json.loads((FILES / "names.json").read_text()), interface.names()
    assert released.keys() - now.keys() == set()
    broken = {name: breaks(old, now[name]) for name, old in released.items()}
    assert {name: reasons for name, reasons in broken.items() if reasons} == {}


def test_every_command_takes_the_same_flags():
    released = json.loads((FILES / "commands.json").read_text())
    now = json.loads(json.dumps(interface.commands(main), default=str))
    for command, flags in released.items():
        for flag, old in flags.items():
            new = now[command][flag]
            assert set(old.pop("choices")) <= set(new.pop("choices")), (command, flag)
            assert new == old, (command, flag)
        added = now[command].keys() - flags.keys()
        assert not [flag for flag in added if now[command][flag]["required"]], command


def test_the_import_of_a_saved_reproduction_script_works():
    from metalrnn.backend.preference import preferring

    with preferring("a kernel that no device has"):
        pass


@pytest.mark.parametrize(
    ("new", "is_compatible"),
    [
        (lambda a, b=1, d=3, *, c=2, e=4: 0, True),
        (lambda a=0, b=1, c=2: 0, True),
        (lambda x, b=1, *, c=2: 0, False),
        (lambda a, d=3, b=1, *, c=2: 0, False),
        (lambda a, *, b=1, c=2: 0, False),
        (lambda a, b=5, *, c=2: 0, False),
        (lambda a, b=1, *, c=2, d: 0, False),
        (lambda a, b=1: 0, False),
    ],
)
def test_additions_pass_and_other_changes_do_not(new, is_compatible):
    old = interface.parameters(lambda a, b=1, *, c=2: 0)
    assert (breaks(old, interface.parameters(new)) == []) == is_compatible
