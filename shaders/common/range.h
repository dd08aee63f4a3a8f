// macOS kills a launch that runs long, so the host cuts large jobs up. This is one launch's piece.
// Pieces never change the order of a sum, so any cut gives the same bits.

struct LaunchRange {
    uint first_group;  // this launch's group 0 is that group of the whole job
    uint first, last;  // the range of the kernel's outer loop
};
