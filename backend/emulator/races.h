// Finds data races, whatever order the threads happen to run in.
//
// Every word of writable memory remembers its last write and its reads as stamps: a time and a
// thread. The clock ticks at each launch, threadgroup and barrier, and is never set back. So stamps
// from earlier launches are simply old, and nothing has to be cleared.

namespace {

typedef u64 Stamp;

enum : Stamp {
    THREAD = 1023,
    SEVERAL_LANES = 1024,       // read by several threads of THREAD's SIMD group
    SEVERAL_SIMD_GROUPS = 2048,
    SPLIT = 4096,               // the word's bytes have cells of their own
    TICK = 8192,
};

enum Space { DEVICE, THREADGROUP };  // bit numbers in mem_flags

Stamp now, launch_began, group_began;
Stamp last_barrier[2];                         // by Space: a barrier orders only what it names
Stamp last_simd_barrier[2][MAX_THREADS / 32];

struct Cell {
    Stamp write, read;
};

enum { PAGE_CELLS = 1024, PAGES_KEPT = 2048 };
size_t pages_in_use;

// Cells in pages that are made on first touch, so that untouched memory costs nothing.
struct Shadow {
    Cell** pages;
    size_t page_count;

    Cell& operator[](size_t index) {
        const size_t page = index / PAGE_CELLS;
        if (__builtin_expect(page >= page_count || !pages[page], 0)) add_page(page);
        return pages[page][index % PAGE_CELLS];
    }

    __attribute__((noinline)) void add_page(size_t page) {
        if (page >= page_count) {
            pages = allocated((Cell**)realloc(pages, 2 * (page + 1) * sizeof(Cell*)));
            while (page_count < 2 * (page + 1)) pages[page_count++] = nullptr;
        }
        pages[page] = allocated((Cell*)calloc(PAGE_CELLS, sizeof(Cell)));
        pages_in_use++;
    }

    void release() {
        for (size_t page = 0; page < page_count; page++) free(pages[page]);
        free(pages);
        *this = Shadow();
    }
};

// Older stamps belong to memory that is gone, or to launches that have finished.
template <Space SPACE> Stamp horizon() { return SPACE == DEVICE ? launch_began : group_began; }

inline bool in_my_simd_group(Stamp stamp) {
    return (stamp & (SEVERAL_SIMD_GROUPS | (THREAD - 31))) == (thread_index & ~31u);
}

// Whether Metal promises that the stamped access is over before the running thread's next one.
template <Space SPACE> ALWAYS_INLINE bool happened_before(Stamp stamp) {
    if (stamp < group_began) return stamp < horizon<SPACE>();
    if (stamp < last_barrier[SPACE] || stamp % TICK == thread_index) return true;
    return in_my_simd_group(stamp) && stamp < last_simd_barrier[SPACE][thread_index / 32];
}

// One stamp stands for all the reads that a later write could race with.
template <Space SPACE> ALWAYS_INLINE void note_read(Cell& cell) {
    if (happened_before<SPACE>(cell.read)) {
        cell.read = now | thread_index;
    } else if (cell.read >= group_began) {
        const Stamp several = in_my_simd_group(cell.read) ? SEVERAL_LANES : SEVERAL_SIMD_GROUPS;
        cell.read = now | (cell.read % TICK) | several;
    }
}

// Whether this read can be skipped: others' reads at this time have checked and stamped as much.
inline bool adds_nothing(const Cell& cell) {
    const bool by_my_lanes = (cell.read | 31) == (now | SEVERAL_LANES | thread_index | 31);
    return by_my_lanes || cell.read >= (now | SEVERAL_SIMD_GROUPS);
}

void tick_for_group() {
    group_began = last_barrier[DEVICE] = last_barrier[THREADGROUP] = now += TICK;
}

void tick_for_barrier(int flags) {
    now += TICK;
    if (flags >> DEVICE & 1) last_barrier[DEVICE] = now;
    if (flags >> THREADGROUP & 1) last_barrier[THREADGROUP] = now;
}

void tick_for_simd_barrier(int flags) {
    now += TICK;
    if (flags >> DEVICE & 1) last_simd_barrier[DEVICE][thread_index / 32] = now;
    if (flags >> THREADGROUP & 1) last_simd_barrier[THREADGROUP][thread_index / 32] = now;
}

}  // namespace
