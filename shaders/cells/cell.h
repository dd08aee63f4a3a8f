// What a cell type's header builds on. It defines HAS_C, `cell_forward` and `cell_backward`.

// One hidden unit's state, or its gradient. A cell without a c leaves it alone.
struct State {
    float h, c;
};
