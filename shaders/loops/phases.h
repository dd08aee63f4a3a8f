// What the portable time loops share. A step has one phase, or two with a projection: each
// multiplies some rows' vectors by a packed matrix, and needs all of the phase before it.
#include "common/layer.h"

// A pure launch of a spread loop takes one step. It reads the state from the launch before, and
// writes all of it anew. What is (T, B, D, size) elsewhere it writes as (B, D, size), to be stacked.
#if defined(MR_PURE) && defined(MR_SPREAD)
enum { ONE_STEP = 1 };
#else
enum { ONE_STEP = 0 };
#endif

// The row that time t has in the arrays that a loop writes.
inline uint written_row(Sizes n, Sequence q, uint t) {
    return ONE_STEP ? q.b * n.D + q.d : step_row(n, q, t);
}

// A group's rows of the batch. `slices` groups share their columns.
struct Tile {
    uint slice, slices, d, first_row, rows;
};

inline Tile tile_of(Sizes n, uint group, uint slices, uint rows) {
    const uint first_row = group / slices / n.D * rows;
    return Tile{group % slices, slices, group / slices % n.D, first_row,
                min(n.B - first_row, rows)};
}

struct Phase {
    uint steps_before;
    bool projecting;
};

inline Phase phase_of(Sizes n, uint index) {
    return Phase{index >> n.projects, (index & n.projects) != 0};
}

// All sizes are in quads.
struct Product {
    device const float4* vectors;  // (rows, depth), `vector_pitch` apart
    uint rows, vector_pitch;
    device const float4* matrix;   // (4 depth, width), `matrix_pitch` apart
    uint matrix_pitch;
    uint depth, width;
    uint type;                     // the matrix's `WeightType`: see blocks.h
    device const float4* scales;   // (width,), in int8
};

// How many of a tile's rows are stored at time t. `q` is any sequence of the batch.
inline uint stored_rows(Sizes n, Tile tile, Sequence q, uint t) {
    const uint rows = tokens_before(n, q, t + 1) - tokens_before(n, q, t);
    return min(max(rows, tile.first_row) - tile.first_row, tile.rows);
}
