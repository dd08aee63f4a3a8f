// The product in a step of the tiled time loops: MR_ROWS row vectors times a packed matrix, so that
// each weight that is loaded serves them all. It takes any size.
//
// A group takes a band of the matrix's columns at a time. The core's header does the arithmetic, in
// a threadgroup array `partial` of PARTIAL_QUADS.
#include "loops/phases.h"

struct Band {
    uint first, quads, parts;
};

#include "loops/tiled_{CORE}.h"

// If several groups share a tile's rows, they take its bands in turn. They cannot wait for each
// other, so a launch then takes only one phase.
inline Band first_own_band(Product product, Tile tile) {
    Band band = first_band(product);
    band.first = tile.slice * band.quads;
    return band;
}
