// Checks every memory access of a kernel. The calls come from the compiler's thread and undefined-
// behaviour sanitizers, whose own libraries are never linked: this file's hooks replace them.

// A device buffer, as in memory.py.
struct Memory {
    char* base;
    size_t size;
    bool* written;     // (size,), kept while any byte is unwritten
    size_t unwritten;  // how many bytes are unwritten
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
    CONSTANTS = 0,
    FIRST_BUFFER,
    FIRST_ARRAY = FIRST_BUFFER + MAX_BUFFERS,
    REGIONS = FIRST_ARRAY + MAX_ARRAYS,
};

const u64 ALL_WRITTEN = 0x0101010101010101;  // eight times true

Region regions[REGIONS];
Shadow word_cells[REGIONS], byte_cells[REGIONS];
unsigned char region_by_caller[4096];  // a guess: an instruction nearly always uses one region
u64 bytes_read[REGIONS];               // by all threads of all launches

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
        snprintf(who, sizeof who, "thread %lu, with no barrier on that memory between",
                 stamp & THREAD);
    }
    fail("race: a %s of byte %zu of %s '%s' follows a %s by %s", write ? "write" : "read", offset,
         noun(region), region.name, earlier, who);
}

__attribute__((noreturn, cold)) void fail_uninitialised(const Region& region, size_t offset) {
    fail("uninitialised read at byte %zu of %s '%s'", offset, noun(region), region.name);
}

template <Space SPACE, bool WRITE>
ALWAYS_INLINE void check_cell(Cell& cell, const Region& region, size_t offset) {
    if (!WRITE && SPACE == THREADGROUP && cell.write < group_began) {
        fail_uninitialised(region, offset);
    }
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

// For `words` that lie within 16 aligned bytes, and so in one page.
template <Space SPACE, bool WRITE>
ALWAYS_INLINE void check_words(uint index, size_t offset, size_t words) {
    Cell* cells = &word_cells[index][offset / 4];
    for (size_t i = 0; i < words; i++) {
        if (!WRITE && adds_nothing(cells[i])) continue;
        if (is_split<SPACE>(cells[i])) check_bytes<SPACE, WRITE>(index, offset + 4 * i, 4);
        else check_cell<SPACE, WRITE>(cells[i], regions[index], offset + 4 * i);
    }
}

template <Space SPACE, bool WRITE, size_t N>
ALWAYS_INLINE void check_races(uint index, size_t offset) {
    if (N < 4) check_bytes<SPACE, WRITE>(index, offset, N);
    else check_words<SPACE, WRITE>(index, offset, N / 4);
}

template <size_t N> ALWAYS_INLINE bool is_written(const Memory& memory, size_t offset) {
    if (!memory.unwritten) return true;
    u64 flags[2] = {ALL_WRITTEN, ALL_WRITTEN};
    __builtin_memcpy(flags, memory.written + offset, N);
    return (flags[0] & flags[1]) == ALL_WRITTEN;
}

template <bool WRITE, size_t N>
ALWAYS_INLINE void check_written(const Region& region, size_t offset) {
    Memory& memory = *region.memory;
    if (is_written<N>(memory, offset)) return;
    bool* written = memory.written + offset;
    size_t known = 0;
    if (!WRITE) {
        while (written[known]) known++;
        fail_uninitialised(region, offset + known);
    }
    for (size_t i = 0; i < N; i++) known += written[i];
    __builtin_memset(written, true, N);
    memory.unwritten -= N - known;
}

template <bool WRITE, size_t N>
__attribute__((noinline)) void check_in_full(const char* address, unsigned char& guess) {
    if (!holds(regions[guess], address, N)) guess = find_region(address, N, WRITE);
    const uint index = guess;
    const Region& region = regions[index];
    const size_t offset = address - region.base;
    if (region.kind == Region::UNCHECKED) return;
    if (!WRITE) bytes_read[index] += N;
    if (offset % N) {
        fail("misaligned access of %zu bytes at byte %zu of %s '%s'", N, offset, noun(region),
             region.name);
    }
    if (region.kind == Region::THREADGROUP_ARRAY) {
        return check_races<THREADGROUP, WRITE, N>(index, offset);
    }
    if (WRITE && region.other_name) {
        fail("write to a buffer that is bound twice, as '%s' and '%s'", region.name,
             region.other_name);
    }
    if (WRITE && region.kind == Region::READ_ONLY) {
        fail("write to read-only buffer '%s'", region.name);
    }
    if (region.kind == Region::BUFFER) check_races<DEVICE, WRITE, N>(index, offset);
    check_written<WRITE, N>(region, offset);
}

// An access of N bytes that claims to be aligned to N. Most need only these first few tests.
template <bool WRITE, size_t N> ALWAYS_INLINE void check(const void* pointer, const void* caller) {
    const char* address = (const char*)pointer;
    const bool aligned = size_t(address) % N == 0;
    if (size_t(address - stacks[0]) < sizeof stacks) {
        if (!aligned) fail("misaligned access of %zu bytes in thread memory", N);
        return;
    }
    unsigned char& guess = region_by_caller[size_t(caller) % sizeof region_by_caller];
    const Region& region = regions[guess];
    if (!WRITE && region.kind == Region::READ_ONLY && aligned && holds(region, address, N)) {
        if (is_written<N>(*region.memory, address - region.base)) {
            bytes_read[guess] += N;
            return;
        }
    }
    check_in_full<WRITE, N>(address, guess);
}

// An access of any size and alignment: by words where it can be.
template <bool WRITE> void check_range(const void* pointer, size_t size, const void* caller) {
    const char* address = (const char*)pointer;
    if (size_t(address - stacks[0]) < sizeof stacks) return;
    if ((size_t(address) | size) % 4 == 0) {
        for (size_t i = 0; i < size; i += 4) check<WRITE, 4>(address + i, caller);
    } else {
        for (size_t i = 0; i < size; i++) check<WRITE, 1>(address + i, caller);
    }
}

// How the undefined-behaviour sanitizer's descriptions begin.
struct Location {
    const char* file;
    uint line;
};

}  // namespace

#define CALLER __builtin_return_address(0)
#define HOOKS(N)                                                                    \
    void __tsan_read##N(void* at) { check<false, N>(at, CALLER); }                  \
    void __tsan_write##N(void* at) { check<true, N>(at, CALLER); }                  \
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
void* __tsan_memcpy(void* to, const void* from, size_t size) {
    return __tsan_memmove(to, from, size);
}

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
