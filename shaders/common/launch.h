// How every kernel starts and ends. A kernel's first arguments are always
//
//   constant Params& p   [[buffer(0)]]   sizes, offsets and strides, as 32-bit fields
//   device uint* stamps  [[buffer(1)]]   (1 + groups), zeroed by a launcher that checks them
//
// metalcompute neither lets us set the threadgroup size nor reports a launch that the GPU dropped
// or killed. So kernels leave stamps, and the launcher reads them back.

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
