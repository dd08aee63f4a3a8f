// What a compiled kernel and the emulator's runtime know of each other.

typedef unsigned int uint;
typedef float Floats __attribute__((vector_size(16)));

// Where in the Metal source a barrier or a SIMD function was called.
struct Site {
    const char* file;
    int line;
    __attribute__((always_inline))
    constexpr Site(const char* file = __builtin_FILE(), int line = __builtin_LINE())
        : file(file), line(line) {}
};

struct Argument {
    int slot;  // -1 if it is not a buffer
    const char* name;
    bool writable;
};

struct Kernel {
    void (*run)(char* const* buffers, uint thread_index, uint group_index, uint group_size,
                uint group_count);
    uint max_threads;
    const Argument* arguments;
    uint argument_count;
};

#pragma GCC visibility push(default)
extern "C" {
void* emu_threadgroup(uint index, unsigned long size, const char* name);
void emu_group_barrier(int flags, Site site);
void emu_simd_barrier(int flags, Site site);
uint emu_lane() __attribute__((const));
Floats emu_shuffle(Floats value, uint lane, Site site);
void emu_require_same(unsigned long a, unsigned long b, Site site);
Floats emu_matrix_product(Floats a_and_b, float c0, float c1, Site site);
bool emu_long_loop();  // lets the runtime pause or stop a long loop; always returns false
unsigned short emu_to_half(float value) __attribute__((const));
float emu_from_half(unsigned short bits) __attribute__((const));
}
#pragma GCC visibility pop
