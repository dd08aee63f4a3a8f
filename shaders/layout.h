// Address arithmetic: the shaders' half of backend/layout.py. Offsets and strides are signed and
// count elements. The host has checked that every address fits 31 bits.

struct View2 {
    int offset;
    int strides[2];
};

struct View3 {
    int offset;
    int strides[3];
};

inline int address(View2 v, uint i, uint j) {
    return v.offset + int(i) * v.strides[0] + int(j) * v.strides[1];
}

inline int address(View3 v, uint i, uint j, uint k) {
    return v.offset + int(i) * v.strides[0] + int(j) * v.strides[1] + int(k) * v.strides[2];
}
