// Some steps of one direction of a layer, as `Window` in backend/protocol.py describes them.
#include "common/layout.h"

struct Window {
    uint T, first, rows, reverse;
    int lengths;  // the offset; negative if all rows have T steps
};

inline uint length_of(Window w, device const int* lengths, uint b) {
    return w.lengths < 0 ? w.T : clamp(lengths[w.lengths + b], 0, int(w.T));
}
