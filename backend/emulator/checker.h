// Checks every memory access of a kernel. The calls come from the compiler's thread and undefined-
// behaviour sanitizers, whose own libraries are never linked: the hooks at the end stand in.

// A device buffer, as in memory.py.
struct Memory {
    char* base;
    size_t size;
    bool* written;     // (size,), kept while any byte is unwritten
    size_t unwritten;  // how many are
};

namespace {

// A range of addresses that a kernel may use.
struct Region {
    char* base;
    size_t size;
    enum { UNCHECKED, READ_ONLY, BUFFER, THREADGROUP_ARRAY } kind;
    Memory* memory;
    const char* name;
    const char* other_name;  // if the buffer is bound to a second slot
};

enum {
    MAX_BUFFERS = 31,
    MAX_ARRAYS = 32,
    STACKS = 0,
    CONSTANTS,
    FIRST_BUFFER,
    FIRST_ARRAY = FIRST_BUFFER + MAX_BUFFERS,
    REGIONS = FIRST_ARRAY + MAX_ARRAYS,
};

Region regions[REGIONS];
Shadow word_cells[REGIONS], byte_cells[REGIONS];
unsigned char region_by_caller[4096];  // a guess: an instruction nearly always uses one region

const char* noun(const Region& region) {
    return region.kind == Region::THREADGROUP_ARRAY ? "threadgroup array" : "buffer";
}

inline bool holds(const Region& region, const char* address, size_t size) {
    const size_t offset = address - region.base;
    return offset < region.size && offset + size <= region.size;
}

// The region of an access. If it has none, the report names the nearest.
__attribute__((noinline)) uint find_region(const char* address, size_t size, bool write) {
    const Region* nearest = nullptr;
    size_t least = ~size_t(0);
    for (uint i = 0; i < REGIONS; i++) {
        const Region& region = regions[i];
        if (holds(region, address, size)) return i;
        if (!region.name) continue;
        const char* end = region.base + region.size;
        const size_t distance = address < region.base ? region.base - address
                                : address > end       ? address - end
                                                      : 0;
        if (distance < least) least = distance, nearest = &region;
    }
    const char* access = write ? "write" : "read";
    if (!nearest) fail("out-of-bounds %s at address %p", access, address);
    fail("out-of-bounds %s at byte %ld of %s '%s', which has %zu bytes", access,
         long(address - nearest->base), noun(*nearest), nearest->name, nearest->size);
}

__attribute__((noreturn, cold)) void fail_race(const Region& region, size_t offset, bool write,
                                               const char* earlier, Stamp stamp) {
    char who[80];
    if (stamp < group_began) {
        snprintf(who, sizeof who, "another threadgroup");
    } else if (stamp & (SEVERAL_LANES | SEVERAL_SIMD_GROUPS)) {
        snprintf(who, sizeof who, "several threads, with no barrier on that memory between");
    } else {
        snprintf(who, sizeof who, "thread %lu, with no barrier on that memory between", stamp & THREAD);
    }
    fail("race: a %s of byte %zu of %s '%s' follows a %s by %s", write ? "write" : "read", offset,
         noun(region), region.name, earlier, who);
}

__attribute__((noreturn, cold)) void fail_uninitialised(const Region& region, size_t offset) {
    fail("uninitialised read at byte %zu of %s '%s'", offset, noun(region), region.name);
}

template <Space SPACE, bool WRITE>
inline void check_cell(Cell& cell, const Region& region, size_t offset) {
    if (!WRITE && SPACE == THREADGROUP && cell.write < group_began) fail_uninitialised(region, offset);
    if (!happened_before<SPACE>(cell.write)) fail_race(region, offset, WRITE, "write", cell.write);
    if (!WRITE) return note_read<SPACE>(cell);
    if (!happened_before<SPACE>(cell.read)) fail_race(region, offset, WRITE, "read", cell.read);
    cell.write = now | thread_index;
}

template <Space SPACE> inline bool is_split(const Cell& word) {
    return (word.write & SPLIT) && word.write >= horizon<SPACE>();
}

// For accesses that are not whole words: neighbouring bytes may belong to different threads.
template <Space SPACE, bool WRITE>
__attribute__((noinline)) void check_bytes(uint index, size_t offset, size_t size) {
    for (size_t byte = offset; byte < offset + size; byte++) {
        Cell& word = word_cells[index][byte / 4];
        if (!is_split<SPACE>(word)) {
            for (size_t i = 0; i < 4; i++) byte_cells[index][byte / 4 * 4 + i] = word;
            word.write = now | SPLIT;
        }
        check_cell<SPACE, WRITE>(byte_cells[index][byte], regions[index], byte);
    }
}

template <Space SPACE, bool WRITE> inline void check_races(uint index, size_t offset, size_t size) {
    if ((offset | size) % 4) return check_bytes<SPACE, WRITE>(index, offset, size);
    for (size_t at = offset; at < offset + size; at += 4) {
        Cell& word = word_cells[index][at / 4];
        if (is_split<SPACE>(word)) check_bytes<SPACE, WRITE>(index, at, 4);
        else check_cell<SPACE, WRITE>(word, regions[index], at);
    }
}

template <bool WRITE> inline void check_written(const Region& region, size_t offset, size_t size) {
    Memory& memory = *region.memory;
    if (!memory.unwritten) return;
    for (size_t byte = offset; byte < offset + size; byte++) {
        if (memory.written[byte]) continue;
        if (!WRITE) fail_uninitialised(region, byte);
        memory.written[byte] = true;
        memory.unwritten--;
    }
}

template <bool WRITE>
inline __attribute__((always_inline)) void check(const void* pointer, size_t size, size_t alignment,
                                                 const void* caller) {
    const char* address = (const char*)pointer;
    unsigned char& guess = region_by_caller[size_t(caller) % sizeof region_by_caller];
    if (!holds(regions[guess], address, size)) guess = find_region(address, size, WRITE);
    const uint index = guess;
    const Region& region = regions[index];
    const size_t offset = address - region.base;
    if (size_t(address) % alignment) {
        fail("misaligned access of %zu bytes at byte %zu of %s '%s'", size, offset, noun(region),
             region.name);
    }
    if (region.kind == Region::UNCHECKED) return;
    if (region.kind == Region::THREADGROUP_ARRAY) {
        return check_races<THREADGROUP, WRITE>(index, offset, size);
    }
    if (WRITE && region.other_name) {
        fail("write to a buffer that is bound twice, as '%s' and '%s'", region.name, region.other_name);
    }
    if (WRITE && region.kind == Region::READ_ONLY) fail("write to read-only buffer '%s'", region.name);
    if (region.kind == Region::BUFFER) check_races<DEVICE, WRITE>(index, offset, size);
    check_written<WRITE>(region, offset, size);
}

template <bool WRITE>
__attribute__((noinline)) void check_range(const void* address, size_t size, const void* caller) {
    if (size) check<WRITE>(address, size, 1, caller);
}

// How the undefined-behaviour sanitizer's descriptions begin.
struct Location {
    const char* file;
    uint line;
};

}  // namespace

#define CALLER __builtin_return_address(0)
#define HOOKS(N)                                                                    \
    void __tsan_read##N(void* at) { check<false>(at, N, N, CALLER); }               \
    void __tsan_write##N(void* at) { check<true>(at, N, N, CALLER); }               \
    void __tsan_unaligned_read##N(void* at) { check_range<false>(at, N, CALLER); }  \
    void __tsan_unaligned_write##N(void* at) { check_range<true>(at, N, CALLER); }

#pragma GCC visibility push(default)
extern "C" {

HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __tsan_read_range(void* at, size_t size) { check_range<false>(at, size, CALLER); }
void __tsan_write_range(void* at, size_t size) { check_range<true>(at, size, CALLER); }

void* __tsan_memset(void* to, int value, size_t size) {
    check_range<true>(to, size, CALLER);
    return __builtin_memset(to, value, size);
}
void* __tsan_memmove(void* to, const void* from, size_t size) {
    check_range<false>(from, size, CALLER);
    check_range<true>(to, size, (char*)CALLER + 1);
    return __builtin_memmove(to, from, size);
}
void* __tsan_memcpy(void* to, const void* from, size_t size) { return __tsan_memmove(to, from, size); }

void __tsan_init() {}
void __tsan_func_entry(void*) {}
void __tsan_func_exit() {}

void __ubsan_handle_out_of_bounds_abort(const Location* where, long index) {
    fail("out-of-bounds array index %d at %s:%u", int(index), where->file, where->line);
}
void __ubsan_handle_divrem_overflow_abort(const Location* where) {
    fail("integer division by zero at %s:%u", where->file, where->line);
}

}
#pragma GCC visibility pop
