// Arithmetic on bools and integers of every width, in 64 bits.
#include "tensors/elements.h"
#include "tensors/operations.h"

typedef ulong Number;  // unsigned, because signed overflow is undefined

inline Number decode(ulong bits, uint type) { return ulong(integer_value(bits, type)); }

inline ulong encode(Number x, uint type) { return type == T_BOOL ? ulong(x != 0) : x; }

inline Number apply(uint operation, Number a, Number b, Number c) {
    switch (operation) {
        case OP_COPY: return a;
        case OP_ADD: return a + b;
        case OP_SUBTRACT: return a - b;
        case OP_MULTIPLY: return a * b;
        case OP_DIVIDE: return a / b;
        case OP_BITWISE_AND: return a & b;
        case OP_BITWISE_OR: return a | b;
        case OP_BITWISE_XOR: return a ^ b;
        case OP_MINIMUM: return long(a) < long(b) ? a : b;
        case OP_MAXIMUM: return long(a) < long(b) ? b : a;
        case OP_WHERE: return a != 0 ? b : c;
        default: return compare(operation, long(a), long(b));
    }
}
