// Runs a launch: its threadgroups one after another, and in each the SIMD groups one after another
// up to the next barrier. A thread that has to wait hands over straight to the next one.
// This file follows interface.h, fibers.h, races.h and checker.h.

namespace {

enum { MAX_THREADGROUP_BYTES = 32768 };

const Kernel* kernel;
Memory* const* bound;  // (bound_count,)
uint bound_count, group_size, group_count;
char* buffers[MAX_BUFFERS];

// Each array has unused addresses on both sides, so that an overrun does not land in the next.
alignas(16) char threadgroup_memory[MAX_ARRAYS][4 * MAX_THREADGROUP_BYTES];
size_t threadgroup_bytes;
u64 barriers;  // that all groups of all launches have passed

enum Wait { SIMD_FUNCTION, SIMD_BARRIER, BARRIER, END };

struct Stop {
    Wait wait;
    int flags;
    Site site;
};

Stop simd_stop, group_stop;  // where the first thread of the SIMD group, and of the group, waits

// The lanes' values in a SIMD function. Early lanes fill one half while late ones read the other.
Floats offers[2][32];
uint offer_half;

void describe(char (&text)[120], const Stop& stop) {
    const char* what = stop.wait == SIMD_FUNCTION ? "a SIMD function" : "a barrier";
    if (stop.wait == END) snprintf(text, sizeof text, "the kernel's end");
    else snprintf(text, sizeof text, "%s at %s:%d", what, stop.site.file, stop.site.line);
}

__attribute__((noreturn, cold)) void fail_divergent(Stop mine, Stop theirs, uint them) {
    char here[120], there[120];
    describe(here, mine);
    describe(there, theirs);
    const bool simd = mine.wait == SIMD_FUNCTION || theirs.wait == SIMD_FUNCTION;
    fail("divergent %s: this thread reached %s, but thread %u reached %s",
         simd ? "SIMD group" : "barrier", here, them, there);
}

inline void require_same_stop(const Stop& mine, const Stop& theirs, uint them) {
    const bool same_place = mine.wait == theirs.wait && mine.site.line == theirs.site.line;
    if (!same_place || mine.flags != theirs.flags) fail_divergent(mine, theirs, them);
}

// The thread to run when the last lane of a SIMD group has stopped.
uint after_simd_group() {
    const Stop stop = simd_stop;
    spend(32);
    if (stop.wait == SIMD_FUNCTION) offer_half ^= 1;
    if (stop.wait == SIMD_BARRIER) tick_for_simd_barrier(stop.flags);
    if (stop.wait < BARRIER) return thread_index - 31;

    if (thread_index == 31) group_stop = stop;
    require_same_stop(stop, group_stop, 0);
    if (thread_index + 1 < group_size) return thread_index + 1;

    barriers += stop.wait == BARRIER;
    if (stop.wait == BARRIER) tick_for_barrier(stop.flags);
    else if (++group_index < group_count) tick_for_group();
    else return_to_python(FINISHED);
    return 0;
}

ALWAYS_INLINE void wait_at(Stop stop) {
    const uint me = thread_index;
    if (me % 32 == 0) simd_stop = stop;
    else require_same_stop(stop, simd_stop, me & ~31u);
    const uint next = me % 32 == 31 ? after_simd_group() : me + 1;
    thread_index = next;
    switch_stacks(&fibers[me], fibers[next]);
}

// All 32 lanes' values, once each lane has offered its own.
ALWAYS_INLINE const Floats* exchange(Floats value, Site site) {
    Floats* values = offers[offer_half];
    values[thread_index % 32] = value;
    wait_at({SIMD_FUNCTION, 0, site});
    return values;
}

void run_thread() {
    for (;;) {
        kernel->run(buffers, thread_index, group_index, group_size, group_count);
        wait_at({END, 0, Site("", 0)});
    }
}

void bind(const Argument& argument) {
    if (uint(argument.slot) >= bound_count) {
        fail("no buffer is bound to '%s', slot %d", argument.name, argument.slot);
    }
    Memory* memory = bound[argument.slot];
    const auto kind = argument.writable ? Region::BUFFER : Region::READ_ONLY;
    buffers[argument.slot] = memory->base;
    Region* region = &regions[FIRST_BUFFER];
    while (region->memory && region->memory != memory) region++;
    if (region->memory) region->other_name = argument.name;
    else *region = {memory->base, memory->size, kind, memory, argument.name, nullptr};
}

void run_first_thread() {
    for (uint i = 0; i < kernel->argument_count; i++) {
        if (kernel->arguments[i].slot >= 0) bind(kernel->arguments[i]);
    }
    run_thread();
}

float from_bits(uint bits) {
    float value;
    __builtin_memcpy(&value, &bits, 4);
    return value;
}

uint to_bits(float value) {
    uint bits;
    __builtin_memcpy(&bits, &value, 4);
    return bits;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// ---- For Python

// Sets up a launch of at least `threads` >= 1, in whole groups of the largest size allowed.
void emu_prepare(const Kernel* launched, size_t library_bytes, u64 threads, Memory* const* memory,
                 uint memory_count) {
    kernel = launched;
    bound = memory;
    bound_count = memory_count;
    group_size = kernel->max_threads / 32 * 32;
    group_count = (threads + group_size - 1) / group_size;
    thread_index = group_index = threadgroup_bytes = 0;
    for (Region& region : regions) region = Region();
    // A kernel's `constant` tables lie in its library, on one side of its code or the other.
    regions[CONSTANTS] = {(char*)kernel->run - library_bytes, 2 * library_bytes};
    for (uint thread = 0; thread < group_size; thread++) {
        start_fiber(thread, thread ? run_thread : run_first_thread);
    }
    paused = fibers[0];
    launch_began = now += TICK;
    tick_for_group();
}

// Runs one slice of the launch.
int emu_resume() {
    work_left = SLICE;
    switch_stacks(&python, paused);
    if (status != PAUSED && pages_in_use > PAGES_KEPT) {
        for (uint i = 0; i < REGIONS; i++) word_cells[i].release(), byte_cells[i].release();
        pages_in_use = 0;
    }
    return status;
}

const char* emu_report() { return report; }

// Adds to the fields of machine.py's `Counts`. A kernel's first two buffers hold no data.
void emu_count(u64* counts) {
    for (uint i = FIRST_BUFFER + 2; i < REGIONS; i++) counts[i >= FIRST_ARRAY] += bytes_read[i];
    counts[2] += barriers;
}

// ---- For kernels

void* emu_threadgroup(uint index, unsigned long size, const char* name) {
    if (index >= MAX_ARRAYS) fail("the emulator takes at most %d threadgroup arrays", MAX_ARRAYS);
    Region& region = regions[FIRST_ARRAY + index];
    if (!region.base) {
        threadgroup_bytes += (size + 15) / 16 * 16;
        if (threadgroup_bytes > MAX_THREADGROUP_BYTES) {
            fail("more than 32 KB of threadgroup memory: %zu bytes with '%s'", threadgroup_bytes,
                 name);
        }
        char* base = threadgroup_memory[index] + MAX_THREADGROUP_BYTES;
        region = {base, size, Region::THREADGROUP_ARRAY, nullptr, name, nullptr};
    }
    return region.base;
}

void emu_group_barrier(int flags, Site site) { wait_at({BARRIER, flags, site}); }
void emu_simd_barrier(int flags, Site site) { wait_at({SIMD_BARRIER, flags, site}); }
uint emu_lane() { return thread_index % 32; }

bool emu_long_loop() {
    spend(64);
    return false;
}

Floats emu_shuffle(Floats value, uint lane, Site site) {
    if (lane >= 32) fail("out-of-bounds shuffle from lane %u at %s:%d", lane, site.file, site.line);
    return exchange(value, site)[lane];
}

void emu_require_same(unsigned long a, unsigned long b, Site site) {
    typedef u64 Pair __attribute__((vector_size(16)));
    const Pair first = (Pair)exchange((Floats)Pair{a, b}, site)[0];
    if (first[0] != a || first[1] != b) {
        fail("divergent SIMD group: its lanes name different matrices at %s:%d", site.file,
             site.line);
    }
}

// This lane's two elements of c + a * b, in the layout that msl.h describes.
Floats emu_matrix_product(Floats a_and_b, float c0, float c1, Site site) {
    const Floats* lanes = exchange(a_and_b, site);
    const uint row = thread_index % 32 / 4, pair = thread_index % 4;
    for (uint k = 0; k < 8; k++) {
        const float a = lanes[row * 4 + k / 2][k % 2];
        c0 += a * lanes[k * 4 + pair][2];
        c1 += a * lanes[k * 4 + pair][3];
    }
    return Floats{c0, c1};
}

// Rounds to nearest, ties to even. Compilers' own half types need a library on x86-64.
unsigned short emu_to_half(float value) {
    const uint sign = to_bits(value) >> 16 & 0x8000, magnitude = to_bits(value) & 0x7fffffff;
    if (magnitude > 0x7f800000) return sign | 0x7e00;
    if (magnitude >= to_bits(65520.0f)) return sign | 0x7c00;
    // Adding 0.5 leaves a float with the spacing of subnormal halves, 2^-24.
    const uint subnormal = to_bits(from_bits(magnitude) + 0.5f) - to_bits(0.5f);
    if (magnitude < 113u << 23) return sign | subnormal;
    // The exponents' biases differ by 112, and a half has 13 bits less.
    return sign | (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
}

float emu_from_half(unsigned short bits) {
    const uint sign = uint(bits & 0x8000) << 16, magnitude = bits & 0x7fff;
    if (magnitude >= 0x7c00) return from_bits(sign | 0x7f800000 | magnitude << 13);
    if (magnitude < 0x400) return from_bits(sign | to_bits(magnitude / 16777216.0f));
    return from_bits(sign | ((magnitude << 13) + (112u << 23)));
}

}
#pragma GCC visibility pop
