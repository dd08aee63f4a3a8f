// What elementwise.metal can compute, in the order of `Operation` in backend/ops.py.
// integers.h and floats.h each define the same four names: Number, decode, encode and apply.

enum Operation {
    OP_COPY, OP_ADD, OP_SUBTRACT, OP_MULTIPLY, OP_DIVIDE,
    OP_LESS, OP_LESS_EQUAL, OP_EQUAL, OP_NOT_EQUAL,
    OP_BITWISE_AND, OP_BITWISE_OR, OP_BITWISE_XOR, OP_MINIMUM, OP_MAXIMUM, OP_WHERE,
    OP_SIGMOID, OP_TANH, OP_SIGMOID_BACKWARD, OP_TANH_BACKWARD,
    OP_CROSS_ENTROPY, OP_CROSS_ENTROPY_BACKWARD
};

inline bool compare(uint operation, long a, long b) {
    if (operation == OP_LESS) return a < b;
    if (operation == OP_LESS_EQUAL) return a <= b;
    return (a == b) == (operation == OP_EQUAL);
}
