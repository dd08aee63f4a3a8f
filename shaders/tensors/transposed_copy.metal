// A copy of planes (rows, columns) whose source is dense down a column and whose destination is
// dense along a row. A tile turns in threadgroup memory, so both sides move whole cache lines.
#include "common/launch.h"
#include "common/layout.h"

enum { PITCH = MR_TILE + 1 };  // odd, which spreads a tile's column over the memory banks

struct Params {
    uint first_group, rows, columns;
    uint shares_buffer;  // the source is in the destination's buffer
    int row_stride;      // the destination's
    int column_stride;   // the source's
    ShapeN planes;
    ViewN destination, source;  // of each plane's first element
};

[[max_total_threads_per_threadgroup(MR_THREADS)]]
kernel void transposed_copy(constant Params& p [[buffer(0)]],
                            device uint* stamps [[buffer(1)]],
                            device MR_WORD* destination [[buffer(2)]],
                            device const MR_WORD* other [[buffer(3)]],
                            uint tid [[thread_position_in_threadgroup]],
                            uint group [[threadgroup_position_in_grid]],
                            uint threads [[threads_per_threadgroup]]) {
    threadgroup MR_WORD tile[MR_TILE * PITCH];
    if (!begin_group(stamps, group, tid, threads)) return;
    device const MR_WORD* source = p.shares_buffer ? destination : other;
    const uint across = (p.columns + MR_TILE - 1) / MR_TILE;
    const uint down = (p.rows + MR_TILE - 1) / MR_TILE;
    const uint index = p.first_group + group, plane = index / (across * down);
    const uint top = index / across % down * MR_TILE, left = index % across * MR_TILE;
    const View2 from = {address_of(p.planes, p.source, plane), {1, p.column_stride}};
    const View2 to = {address_of(p.planes, p.destination, plane), {p.row_stride, 1}};
    const uint lane = tid % MR_TILE;
#pragma unroll
    for (uint n = 0; n < MR_TILE * MR_TILE; n += MR_THREADS) {
        const uint line = (n + tid) / MR_TILE;
        if (top + lane < p.rows && left + line < p.columns)
            tile[line * PITCH + lane] = source[address_of(from, top + lane, left + line)];
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
#pragma unroll
    for (uint n = 0; n < MR_TILE * MR_TILE; n += MR_THREADS) {
        const uint line = (n + tid) / MR_TILE;
        if (top + line < p.rows && left + lane < p.columns)
            destination[address_of(to, top + line, left + lane)] = tile[lane * PITCH + line];
    }
    finish_group(stamps, group, tid);
}
