// Each thread of a threadgroup is a fiber: a stack, and a switch that costs a few nanoseconds.
// One fiber runs at a time. Python drives them in slices, so that it can stop a launch.

#define ALWAYS_INLINE inline __attribute__((always_inline))

typedef unsigned long u64;
typedef __SIZE_TYPE__ size_t;

// Declared by hand: ziglang's clang is used without a C library's headers.
extern "C" {
void* calloc(size_t count, size_t size);
void* realloc(void* block, size_t size);
void free(void* block);
int snprintf(char* text, size_t size, const char* format, ...);
int vsnprintf(char* text, size_t size, const char* format, __builtin_va_list arguments);
}

// Saves the callee's registers and stack pointer, and continues on the stack `to`.
extern "C" void switch_stacks(void** from, void* to) asm("switch_stacks");

#if defined(__x86_64__)
enum { FRAME_WORDS = 8, RETURN_WORD = 6 };
asm(R"(
    .text
switch_stacks:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    ret
)");
#elif defined(__aarch64__)
enum { FRAME_WORDS = 20, RETURN_WORD = 11 };
asm(R"(
    .text
    .p2align 2
switch_stacks:
    sub sp, sp, #160
    stp x19, x20, [sp, #0]
    stp x21, x22, [sp, #16]
    stp x23, x24, [sp, #32]
    stp x25, x26, [sp, #48]
    stp x27, x28, [sp, #64]
    stp x29, x30, [sp, #80]
    stp d8, d9, [sp, #96]
    stp d10, d11, [sp, #112]
    stp d12, d13, [sp, #128]
    stp d14, d15, [sp, #144]
    mov x2, sp
    str x2, [x0]
    mov sp, x1
    ldp x19, x20, [sp, #0]
    ldp x21, x22, [sp, #16]
    ldp x23, x24, [sp, #32]
    ldp x25, x26, [sp, #48]
    ldp x27, x28, [sp, #64]
    ldp x29, x30, [sp, #80]
    ldp d8, d9, [sp, #96]
    ldp d10, d11, [sp, #112]
    ldp d12, d13, [sp, #128]
    ldp d14, d15, [sp, #144]
    add sp, sp, #160
    ret
)");
#else
#error "the emulator runs on x86-64 and 64-bit Arm"
#endif

namespace {

enum Status { FINISHED, PAUSED, FAULT, OUT_OF_MEMORY };  // as in machine.py

enum : uint {
    MAX_THREADS = 1024,
    STACK_BYTES = 65536 + 320,  // not a power of two, so that the stacks' tops share no cache set
    SLICE = 1 << 16,            // the work between two returns to Python, in thread switches
};

alignas(16) char stacks[MAX_THREADS][STACK_BYTES];
void* fibers[MAX_THREADS];  // the stack pointers of those that wait
void* python;
void* paused;
Status status;
char report[512];
int work_left;
uint thread_index, group_index;

void start_fiber(uint thread, void (*body)()) {
    void** frame = (void**)(stacks[thread] + STACK_BYTES) - FRAME_WORDS;
    frame[RETURN_WORD] = (void*)body;
    fibers[thread] = frame;
}

void return_to_python(Status why) {
    status = why;
    switch_stacks(&paused, python);
}

inline void spend(int work) {
    if ((work_left -= work) < 0) return_to_python(PAUSED);
}

// Ends the launch. Its fibers are left where they are: the next launch starts them afresh.
__attribute__((noreturn, cold, format(printf, 1, 2))) void fail(const char* format, ...) {
    char what[400];
    __builtin_va_list arguments;
    __builtin_va_start(arguments, format);
    vsnprintf(what, sizeof what, format, arguments);
    __builtin_va_end(arguments);
    snprintf(report, sizeof report, "%s (threadgroup %u, thread %u)", what, group_index,
             thread_index);
    return_to_python(FAULT);
    __builtin_unreachable();
}

template <class T> T* allocated(T* block) {
    if (!block) return_to_python(OUT_OF_MEMORY);
    return block;
}

}  // namespace
