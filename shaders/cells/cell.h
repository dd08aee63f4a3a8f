// What a cell's header builds on. The host defines these two from its `Cell`:
//
//   MR_SLOTS     the floats that a hidden unit has for its gates: a power of two
//   MR_C_STATES  the states that a unit has besides h
//
// The header defines two functions of one hidden unit:
//
//   Slots cell_forward(Slots input, Slots recurrent, thread State& state)
//     Moves `state` one step on, and returns what the backward pass needs. `input` is W_ih x with
//     both biases, and `recurrent` is W_hh h, each with gate g in slot g. A split gate, whose two
//     halves are not simply added, has its recurrent bias in a further slot of `input`.
//
//   Slots cell_backward(Slots saved, State entering, thread State& grad)
//     Moves `grad` one step back, leaving out the path through W_hh. Returns the gradient of `input`,
//     which in a split gate's further slot is that of its recurrent half.

// Slots move through memory in pieces.
#if MR_SLOTS < 4
typedef float Piece;
enum { PIECES = MR_SLOTS, UNITS_A_QUAD = 4 / MR_SLOTS, QUADS_A_UNIT = 1 };
#else
typedef float4 Piece;
enum { PIECES = MR_SLOTS / 4, UNITS_A_QUAD = 1, QUADS_A_UNIT = MR_SLOTS / 4 };
#endif

#if MR_SLOTS == 1 || MR_SLOTS == 4
typedef Piece Slots;

inline thread Piece& piece_of(thread Slots& slots, uint) { return slots; }
#else
struct Slots {
    Piece pieces[PIECES];
};

inline thread Piece& piece_of(thread Slots& slots, uint i) { return slots.pieces[i]; }
#endif

inline Slots zero_slots() {
    Slots slots;
    for (uint i = 0; i < PIECES; i++) piece_of(slots, i) = Piece(0.0f);
    return slots;
}

enum { C_STATES = MR_C_STATES };

// One hidden unit's state, or its gradient.
struct State {
    float h;
    float c[MR_C_STATES > 0 ? MR_C_STATES : 1];
};

inline State zero_state() { return State{0.0f, {0.0f}}; }
