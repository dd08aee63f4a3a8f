"""Survivors that no input can kill, each with the argument. They still count as survivors."""

from tools.mutants.mutations import Mutant

# By file, and by the mutated line.
REASONS = {
    (
        "common/activations.h",
        "const float series = a + a * a2 * (-1.0f / 3.0f - a2 * (2.0f / 15.0f));",
    ): (
        "Equal by the accuracy rule: the series serves a < 0.1, where this moves it by under 3e-6."
    ),
    (
        "products/matmul.metal",
        "const uint first = p.range.first * p.block, last = (first + p.block);",
    ): ("The bound only saves work: a tile's loads give zero past the operands' edge."),
    ("products/matrix.h", "return m.view.strides[0] == 1 && misaligned == 0;"): (
        "A stride of 1 is misaligned, so it never holds, and quads are loaded a float at a time."
    ),
    ("tensors/ordered_scatter.metal", "if (true) {"): (
        "A surplus thread's part is at least `parts`, which no row equals modulo `parts`."
    ),
    ("loops/resident.h", "bands = true ? ceil_div(depth, PARTS) : 0;"): (
        "The bound only saves work: the packed weights of a surplus unit are there, and zero."
    ),
    ("products/rnn_gradients.metal", "const uint last = min(first - p.block, m.rows);"): (
        "It wraps round in the first block, which then sums every row; the others sum none."
    ),
    ("products/rnn_gradients.metal", "const uint last = min(first - p.block, a.rows);"): (
        "It wraps round in the first block, which then sums every row; the others sum none."
    ),
    ("products/rnn_gradients.metal", "const uint last = (first + p.block);"): (
        "The bound only saves work: a tile's loads give zero past the matrix's last row."
    ),
    (
        "loops/spread.h",
        "return part * RESULTS + (result - part % MR_LANES * (8 / MR_LANES)) % RESULTS;",
    ): "It rotates the results the other way, for writers and readers alike.",
    ("loops/scan_resident.h", "if (quad_at < m.width && true) {"): (
        "The bound only saves work: nobody reads a surplus part's place in `partial`."
    ),
    ("loops/tiled_scalar.h", "return Band{0, quads, (MR_THREADS / quads)};"): (
        "The bound only saves work: a part past the depth has no terms, and adds zero."
    ),
}


def why_equivalent(mutant: Mutant) -> str | None:
    return REASONS.get((mutant.file, mutant.text.strip()))
