// How every kernel starts and ends. A kernel's first arguments are always
//
//   constant Params& p   [[buffer(0)]]   sizes, offsets and strides, as 32-bit fields
//   device uint* stamps  [[buffer(1)]]   (1 + groups), zeroed by a launcher that checks them
//
// metalcompute neither lets us set the threadgroup size nor reports a launch that the GPU dropped
// or killed. So kernels leave stamps, and the launcher reads them back.

// With MR_PURE the kernel is built for MLX, which gives each launch new outputs that hold garbage.
// So a kernel reads what an earlier launch left in one of its writable buffers through ON_ENTRY,
// which backend/gpu/pure.py turns into an input of its own. MLX checks its launches itself.
#ifdef MR_PURE
enum { PURE = 1 };
#define ON_ENTRY(buffer) buffer##_on_entry

inline bool begin_group(device uint*, uint, uint, uint) { return true; }

inline void finish_group(device uint*, uint, uint) {}
#else
enum { PURE = 0 };
#define ON_ENTRY(buffer) buffer

// In a group's stamp, this asks for the group size alone. As in backend/launchers/metal.py.
enum { DRY_RUN = 0x7fffffff };

// Records the group size that was granted. False, for all threads alike, if it is not ours or if
// this is a dry run. A kernel touches no other buffer before it.
inline bool begin_group(device uint* stamps, uint group, uint tid, uint threads) {
    if (group == 0 && tid == 0) stamps[0] = threads;
    return threads == MR_THREADS && stamps[1 + group] != uint(DRY_RUN);
}

// Marks this group as finished. All its threads must get here, so a kernel has no other return.
inline void finish_group(device uint* stamps, uint group, uint tid) {
    threadgroup_barrier(mem_flags::mem_device);
    if (tid == 0) stamps[1 + group] = 1;
}
#endif
