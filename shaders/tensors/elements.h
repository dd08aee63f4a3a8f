// Elements whose type is known only at run time. All threads of a launch take the same branches,
// so that costs little, and one variant serves every type. Elements travel as their bits.
#include "common/layout.h"

enum Type { T_BOOL, T_UINT8, T_INT8, T_INT16, T_INT32, T_INT64, T_FLOAT16, T_FLOAT32 };

// Metal forbids binding a written buffer twice, so an operand that shares the destination's
// buffer is read through the destination's pointer.
enum Location { IN_OWN_BUFFER, IN_DESTINATION, IN_PARAMS };

struct Operand {
    ViewN view;
    uint type, location;
    uint low, high;  // the bits of a scalar that is IN_PARAMS
};

inline ulong load_bits(device const uchar* data, uint type, int i) {
    if (type == T_FLOAT32 || type == T_INT32) return ((device const uint*)data)[i];
    if (type == T_FLOAT16 || type == T_INT16) return ((device const ushort*)data)[i];
    if (type == T_INT64) return ((device const ulong*)data)[i];
    return data[i];
}

// Integers wrap round: the high bits are dropped.
inline void store_bits(device uchar* data, uint type, int i, ulong bits) {
    if (type == T_FLOAT32 || type == T_INT32) ((device uint*)data)[i] = uint(bits);
    else if (type == T_FLOAT16 || type == T_INT16) ((device ushort*)data)[i] = ushort(bits);
    else if (type == T_INT64) ((device ulong*)data)[i] = bits;
    else data[i] = uchar(bits);
}

// Element n of an operand, in row-major order.
inline ulong operand_bits(constant ShapeN& shape, constant Operand& operand,
                          device const uchar* own, device const uchar* destination, uint n) {
    if (operand.location == IN_PARAMS) return ulong(operand.high) << 32 | operand.low;
    device const uchar* data = operand.location == IN_DESTINATION ? destination : own;
    return load_bits(data, operand.type, address_of(shape, operand.view, n));
}

inline long integer_value(ulong bits, uint type) {
    if (type == T_BOOL) return bits != 0;
    const ulong sign = type == T_INT8 ? 0x80u : type == T_INT16 ? 0x8000u
                     : type == T_INT32 ? 0x80000000u : 0u;
    return long((bits ^ sign) - sign);
}
