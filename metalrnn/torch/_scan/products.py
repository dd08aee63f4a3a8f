"""Matrix products that have a better form than the one the cell gave them."""

from itertools import groupby

import torch

from metalrnn.torch._scan.values import Call, Level, Value, derive


def split_at_joins(call: Call) -> Value | None:
    """cat([x, h]) @ W as x @ W[:I] + h @ W[I:], so that the first product can be hoisted."""
    if call.name not in ("mm", "addmm") or call.kwargs:
        return None
    *terms, left, matrix = call.args
    join, line = left.call, call.line
    if not (
        join and join.name == "cat" and left.level is Level.STATE and matrix.level is Level.FIXED
    ):
        return None
    parts = [part for part in join.args[0] if part.size]
    is_alike = all(part.dtype is left.dtype and part.shape[0] == left.shape[0] for part in parts)
    if not is_alike or all(part.level is Level.STATE for part in parts):
        return None

    shape, start, in_loop = (left.shape[0], matrix.shape[1]), 0, []
    for is_state, group in groupby(parts, lambda part: part.level is Level.STATE):
        run = list(group)
        depth = sum(part.shape[1] for part in run)
        own = derive("cat", torch.cat, [run, 1], (shape[0], depth), line) if run[1:] else run[0]
        rows = derive("narrow", torch.narrow, [matrix, 0, start, depth], (depth, shape[1]), line)
        start += depth
        if is_state:
            in_loop.append(derive("mm", torch.mm, [own, rows], shape, line))
        elif terms and terms[0].level is not Level.STATE:
            terms = [derive("addmm", torch.addmm, [terms[0], own, rows], shape, line), *terms[1:]]
        else:
            terms.insert(0, derive("mm", torch.mm, [own, rows], shape, line))
    total, *others = terms + in_loop
    for term in others:
        total = derive("add", torch.add, [total, term], shape, line)
    return total  # type: ignore[no-any-return]


def transposed(value: Value, call: Call) -> Value:
    *batch, rows, columns = value.shape
    return derive("transpose", torch.transpose, [value, -1, -2], (*batch, columns, rows), call.line)


def with_matrix_on_the_right(call: Call) -> Value:
    """W @ h as (h.T @ W.T).T."""
    a, b = (transposed(value, call) for value in call.inputs)
    shape = *b.shape[:-1], a.shape[-1]
    return transposed(derive(call.name, call.op, [b, a], shape, call.line), call)


def as_a_sum(call: Call) -> Value:
    """A product whose matrix differs from row to row, as elementwise products and their sums."""
    (a, b), line = call.inputs, call.line
    a = derive("unsqueeze", torch.unsqueeze, [a, -1], (*a.shape, 1), line)
    b = derive("unsqueeze", torch.unsqueeze, [b, -3], (*b.shape[:-2], 1, *b.shape[-2:]), line)
    terms = derive("mul", torch.mul, [a, b], (*a.shape[:-1], b.shape[-1]), line)
    return derive("sum", torch.sum, [terms, [-2]], call.outputs[0].shape, line)


def block_diagonal(matrices: Value, repeats: int, call: Call) -> Value:
    """One matrix or a batch of them, each `repeats` times in turn along a diagonal."""
    *_, depth, width = matrices.shape
    blocks = matrices.size // (depth * width) * repeats
    if blocks == 1:
        is_plain = len(matrices.shape) == 2
        args = matrices, (depth, width)
        return matrices if is_plain else derive("view", torch.reshape, args, args[1], call.line)

    def block_diag(given: torch.Tensor) -> torch.Tensor:
        each = [matrix for matrix in given.reshape(-1, depth, width) for _ in range(repeats)]
        return torch.block_diag(*each)  # type: ignore[no-any-return]

    return derive("block_diag", block_diag, [matrices], (blocks * depth, blocks * width), call.line)
