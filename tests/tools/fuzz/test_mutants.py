"""The mutants tool."""

import pytest

from metalrnn import shaders
from tools.mutants import mutations, trial
from tools.mutants.mutations import Mutant


@pytest.mark.parametrize(
    ("line", "mutated"),
    [
        ("threadgroup_barrier(mem_flags::mem_threadgroup);", [";"]),
        ("if (m < p.M && n < p.N) {", ["if (true && n < p.N) {", "if (m < p.M && true) {"]),
        ("last = min(end, p.size);", ["last = (end);"]),
        ("for (k = a + 1; k < n; k += 4) s += x;", ["for (k = a + 1; k < n; k += 4) s = x;"]),
        ("return a - b;  // not a + b", ["return a + b;  // not a + b"]),
        ("i * v.strides[0]", ["i * v.strides[1]", "i * 1"]),
        ("#if MR_A + 1", []),
    ],
)
def test_a_line_is_broken_in_one_place_at_a_time(line, mutated):
    assert [mutant.text for mutant in mutations.of_line("a.h", 1, line)] == mutated


def test_the_selection_is_seeded_and_has_every_kind():
    chosen = mutations.in_order(0)[:150]
    assert chosen == mutations.in_order(0)[:150] != mutations.in_order(1)[:150]
    assert len(set(chosen)) == 150
    assert len({mutant.kind for mutant in chosen}) == 5


@pytest.mark.parametrize(
    ("replacement", "limit", "result"),
    [("true", 60, "killed"), ("(", 60, "does not compile"), ("p.last > n", 3, "survived")],
)
def test_only_a_fault_that_compiles_is_a_kill(replacement, limit, result):
    lines = shaders.read("tensors/dropout.metal").splitlines()
    (index,) = (i for i, line in enumerate(lines) if "n < p.last" in line)
    text = lines[index].replace("n < p.last", replacement)
    mutant = Mutant("tensors/dropout.metal", index + 1, 1, "bound dropped", text)
    assert trial.judge(mutant, trial.Survey(0, []), limit).result == result


def test_a_file_is_picked_with_or_without_its_folder():
    mutant = mutations.Mutant("products/gemm.h", 12, 30, "", "")
    assert all(map(mutant.is_at, ["gemm.h", "products/gemm.h:12", "gemm.h:12:30"]))
    assert not any(map(mutant.is_at, ["m.h", "gemm.h:1", "cells/gemm.h"]))
