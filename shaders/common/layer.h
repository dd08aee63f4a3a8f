// What the kernels of a recurrent layer share. Letters are those of backend/protocol.py.
//
// Each hidden unit has S slots, which lie side by side: cells/cell.h says what is in them. A quad is
// four floats. Step s of the reverse direction is at time t = T - 1 - s. An array whose offset is
// negative was not given.
//
// Packed input leaves the padding out of every (T, B, ...) array: step t's rows begin at starts[t].
#include "common/range.h"
#include "products/matrix.h"

struct Sizes {
    uint T, B, I, H, P, D, G;
    uint tokens;              // T * B, or fewer in packed input
    uint split_gates;         // as in the host's `Cell`
    uint slot_bits;           // log2 of S
    uint slot_quads;          // the quads that hold the slots of H units
    uint projects;            // 1 with a projection, else 0
    uint padded_H, padded_P;  // as in the packed weights
    uint matrix_type;         // these two are as in the host's `LayerSpec`
    uint other_type;
    uint packed_type;         // of W_hh once it is packed: `matrix_type`, or else W_WIDE
};

// `saved` starts with the slots, (T, B, D, slot_quads, 4). These are the offsets of its other planes.
struct Planes {
    int c;            // (states besides h, T, B, D, H): those that entered each step
    int h;            // (T, B, D, P): the h that entered each step
    int unprojected;  // (T, B, D, H): each step's output before the projection
};

struct Boundaries {
    int lengths;
    View2 resets;
    int starts;
};

// One row of the batch in one direction.
struct Sequence {
    uint b, d, length;
    uint resets_end;  // resets count at the times before this one
    uint stored_end;  // the arrays have a row for it at the times before this one
    uint starts_end;  // the entries of `starts`; 0 unless the input is packed
    device const int* starts;
};

inline Sequence sequence_of(Sizes n, Boundaries bounds, device const int* lengths,
                            device const int* starts, uint b, uint d) {
    const uint length = bounds.lengths < 0 ? n.T : clamp(lengths[bounds.lengths + b], 0, int(n.T));
    const bool is_packed = bounds.starts >= 0;
    return Sequence{b, d, length, bounds.resets.offset < 0 ? 0 : length, is_packed ? length : n.T,
                    is_packed ? n.T + 1 : 0, starts + max(bounds.starts, 0)};
}

inline uint time_of(Sizes n, uint d, uint step) { return d == 0 ? step : n.T - 1 - step; }

// Not 0 if the step at time t starts from a zero state. The reverse direction comes from t + 1.
// It returns the loaded byte itself: converting that to a bool would wait for the load.
inline uint is_reset(Sequence q, Boundaries bounds, device const uchar* resets, uint t) {
    return t + q.d < q.resets_end ? resets[address_of(bounds.resets, t + q.d, q.b)] : 0;
}

// Time t's entry in `starts`, or 0 if there is none. Like `is_reset`, it can be called steps early.
inline uint start_of(Sequence q, uint t) { return t < q.starts_end ? q.starts[t] : 0; }

// The rows that a (T, B, size) array has before time t, whose `start_of` is given.
inline uint tokens_before(Sizes n, Sequence q, uint t, uint start) {
    return start + t * (q.starts_end == 0 ? n.B : 0);
}

inline uint tokens_before(Sizes n, Sequence q, uint t) {
    return tokens_before(n, q, t, start_of(q, t));
}

// The row of a (T, B, D, size) array, and that of a (D, B, size) state.
inline uint step_row(Sizes n, Sequence q, uint t, uint start) {
    return (tokens_before(n, q, t, start) + q.b) * n.D + q.d;
}

inline uint step_row(Sizes n, Sequence q, uint t) { return step_row(n, q, t, start_of(q, t)); }

inline uint state_row(Sizes n, Sequence q) { return q.d * n.B + q.b; }

// An element of an array that counts as zero if it was not given.
inline float or_zero(device const float* data, View3 view, uint i, uint j, uint k) {
    return view.offset < 0 ? 0.0f : data[address_of(view, i, j, k)];
}

// A (G*H, columns) weight as (H*S, columns), by unit and slot, with zeros in the other slots.
// With `split`, the split gates are in their further slots, where the recurrent halves belong.
inline Matrix by_slot(Sizes n, device const float* weight, int offset, uint columns, bool split) {
    const View3 view = {offset, {int(columns), int(n.H * columns), 1}};
    Matrix m = strided_matrix(weight, view, n.H, 1u << n.slot_bits, columns);
    m.gap = n.G - n.split_gates;
    m.gap_size = split ? n.split_gates : 0;
    m.lines = n.G + m.gap_size;
    return m;
}

// W_ih or W_hh by slot, as the forward pass takes it: in the layer's type.
inline Matrix forward_weight(Sizes n, device const float* weight, int offset, uint columns) {
    Matrix m = by_slot(n, weight, offset, columns, false);
    m.type = n.matrix_type;
    m.scales = ceil_div(offset + n.G * n.H * columns, 4);
    return m;
}

// Entry r of a (G*H,) bias, by unit and slot as `by_slot` has them.
inline float bias_at(Sizes n, device const float* bias, int offset, uint r, bool split) {
    const Matrix m = by_slot(n, bias, offset, 1, split);
    if (offset < 0 || !has_row(m, r)) return 0.0f;
    return bias_value(bias, n.other_type, element_address(m, r, 0));
}

// What the two biases add to entry r of a cell's `input`.
inline float both_biases(Sizes n, device const float* ih, int ih_offset, device const float* hh,
                         int hh_offset, uint r) {
    return bias_at(n, ih, ih_offset, r, false) + bias_at(n, hh, hh_offset, r, true);
}
