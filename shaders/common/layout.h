// Address arithmetic: the shaders' half of backend/layout.py. Offsets and strides are signed and
// count elements. The host has checked that every address fits 31 bits.
// (A plain `address` would clash with Metal's own `address`, the sampler mode.)

struct View2 {
    int offset;
    int strides[2];
};

struct View3 {
    int offset;
    int strides[3];
};

inline int address_of(View2 v, uint i, uint j) {
    return v.offset + int(i) * v.strides[0] + int(j) * v.strides[1];
}

inline int address_of(View3 v, uint i, uint j, uint k) {
    return v.offset + int(i) * v.strides[0] + int(j) * v.strides[1] + int(k) * v.strides[2];
}

// Any number of axes, innermost first: views of one shape share a `ShapeN`.
struct ShapeN {
    uint rank;
    uint sizes[8];
};

struct ViewN {
    int offset;
    int strides[8];
};

// The address of element n in row-major order. With one axis this costs no division.
inline int address_of(constant ShapeN& shape, constant ViewN& v, uint n) {
    int result = v.offset;
    uint axis = 0;
    for (; axis + 1 < shape.rank; axis++) {
        const uint outer = n / shape.sizes[axis];
        result += int(n - outer * shape.sizes[axis]) * v.strides[axis];
        n = outer;
    }
    return result + int(n) * v.strides[axis];
}
