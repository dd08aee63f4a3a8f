// The time loop of a small traced cell. A group takes one row through every step, and no step waits
// for device memory: the row's `work` is in threadgroup memory, its inputs are loaded a step early,
// and each thread keeps MR_KEPT blocks of the largest matrix in registers.
#include "loops/scan_rows.h"

// Threadgroup memory holds `partial`, the row's `work`, and then its inputs.
enum { SHARED_QUADS = MR_THREADS + (MR_ROW_FLOATS + 3) / 4 };

// A thread's share of one input, on its way to threadgroup memory.
template <uint WIDTH>
struct Early {
    float values[WIDTH / MR_THREADS + 1];

    void load(device const float* input, uint tid) thread {
#pragma unroll
        for (uint first = 0; first < WIDTH; first += MR_THREADS) {
            if (first + tid < WIDTH) values[first / MR_THREADS] = input[first + tid];
        }
    }

    threadgroup const float* store(threadgroup float* near, uint tid) thread {
#pragma unroll
        for (uint first = 0; first < WIDTH; first += MR_THREADS) {
            if (first + tid < WIDTH) near[first + tid] = values[first / MR_THREADS];
        }
        return near;
    }
};

struct EarlyInputs {
    Early<1> ends;
    Early<Pass::STEPS> steps;
    Early<Pass::SAVED> saved;
    Early<Pass::GRAD_Y> grad_y;

    void load(constant Params& p, Buffers a, Lane own, uint t) thread {
        ends.load(a.ends + address_of(p.ends, t, own.b, 0), own.tid);
        steps.load(a.steps + address_of(p.steps, t, own.b, 0), own.tid);
        saved.load(a.saved + address_of(p.saved, t, own.b, 0), own.tid);
        grad_y.load(a.grad_y + address_of(p.grad_y, t, own.b, 0), own.tid);
    }

    Inputs store(threadgroup float* near, uint tid) thread {
        const uint saved_at = Pass::STEPS, grad_y_at = saved_at + Pass::SAVED;
        return Inputs{ends.store(near + grad_y_at + Pass::GRAD_Y, tid), steps.store(near, tid),
                      saved.store(near + saved_at, tid), grad_y.store(near + grad_y_at, tid)};
    }
};

inline Band first_band(Multiplication m) {
    return first_band(Product{nullptr, 1, 0, nullptr, m.width, m.depth, m.width, W_WIDE, nullptr});
}

// Past the edges it gives the last block again.
inline Block block_at(Buffers a, Multiplication m, uint k, uint quad_at) {
    device const float4* w = a.packed + m.matrix + 4 * min(k, m.depth - 1) * m.width + quad_at;
    return Block{w[0], w[m.width], w[2 * m.width], w[3 * m.width]};
}

inline void keep(thread Block* kept, Buffers a, Multiplication m, uint tid) {
    const Band band = first_band(m);
#pragma unroll
    for (uint trip = 0; trip < MR_KEPT; trip++) {
        kept[trip] = block_at(a, m, trip * band.parts + tid / band.quads, tid % band.quads);
    }
}

// As in tiled_scalar.h. The first `kept_trips` blocks of the first band are in `kept`.
inline void multiply(Buffers a, Row row, Multiplication m, thread const Block* kept,
                     uint kept_trips) {
    threadgroup const float* left = (m.from_state ? row.state : row.work) + m.left;
    threadgroup const float4* vector = (threadgroup const float4*)left;
    for (Band band = first_band(m); band.first < m.width; band.first += band.quads) {
        const uint quad_at = band.first + row.tid % band.quads, part = row.tid / band.quads;
        if (quad_at < m.width && part < band.parts) {
            float4 sum = float4(0.0f);
#pragma unroll
            for (uint trip = 0; trip < MR_KEPT; trip++) {
                const uint k = trip * band.parts + part;
                if (trip < kept_trips && k < m.depth) sum = add_block(sum, kept[trip], vector[k]);
            }
#pragma unroll 2
            for (uint first = kept_trips * band.parts; first < m.depth; first += band.parts) {
                const uint k = first + part;
                if (k < m.depth) sum = add_block(sum, block_at(a, m, k, quad_at), vector[k]);
            }
            a.partial[row.tid] = sum;
        }
        kept_trips = 0;
        wait_for_group();
        for (uint j = row.tid; j < 4 * min(band.quads, m.width - band.first); j += MR_THREADS) {
            const float sum = band_result(band, (threadgroup const float*)a.partial, 0, j);
            row.work[m.out + 4 * band.first + j] = sum;
        }
        wait_for_group();
    }
}

inline void take_trips(constant Params& p, Buffers a, Lane own) {
    own.lane = own.tid, own.lanes = MR_THREADS;  // the same, as constants
    threadgroup float* work = (threadgroup float*)(a.partial + MR_THREADS);
    device float* between_launches = a.work + own.b * Pass::WORK;
    EarlyInputs early;
    early.load(p, a, own, time_at(p, p.range.first));
    Block kept[MR_KEPT];
    if (Pass::PRODUCTS > 0) keep(kept, a, multiplication(Pass(), Pass::LARGEST), own.tid);
    if (p.range.first == 0) begin_row(p, a, own, work);
    else for (uint j = own.tid; j < Pass::WORK; j += MR_THREADS) work[j] = between_launches[j];

    for (uint step = p.range.first; step < p.range.last; step++) {
        const Inputs in = early.store(work + Pass::WORK, own.tid);
        early.load(p, a, own, time_at(p, min(step + 1, p.T - 1)));
        const Row row = row_at(p, a, own, time_at(p, step), in, work);
        wait_for_group();
#pragma unroll
        for (uint index = 0; index < Pass::PRODUCTS; index++) {
            const Multiplication m = multiplication(Pass(), index);
            const bool is_first = index == 0 || multiplication(Pass(), index - 1).round != m.round;
            if (is_first) take_phase(Pass(), m.round, row);
            multiply(a, row, m, kept, index == Pass::LARGEST ? MR_KEPT : 0);
        }
        finish_step(own, row);
    }
    if (p.range.last == p.T) finish_row(p, a, own, work);
    else for (uint j = own.tid; j < Pass::WORK; j += MR_THREADS) between_launches[j] = work[j];
}
