// Layers side by side. One launch of a time loop can take up to four layers of a one-direction
// stack, each with groups and buffers of its own. A layer is `lag` trips behind the one that feeds
// it, so it reads only what earlier launches wrote. A layer alone is a stack of one.
#include "common/range.h"

// OF_LAYER is the layer's own among the kernel's arguments NAME, NAME1, NAME2 and NAME3. Choosing it
// takes registers, which the spread loops for larger batches cannot spare: see `Loop.stacks`.
#if defined(MR_PURE) || defined(MR_SPREAD) && MR_ROWS * MR_DOWN > 4
enum { MAX_LAYERS = 1 };
#define OF_LAYER(turn, name) name
#else
enum { MAX_LAYERS = 4 };
#define OF_LAYER(turn, name) \
    (turn.layer < 2 ? (turn.layer == 0 ? name : name##1) : (turn.layer == 2 ? name##2 : name##3))
#endif

struct Stack {
    uint groups;       // of each layer
    uint top;          // the last layer's number
    uint lag;          // in trips
    uint first, last;  // the trips that each layer takes in all
};

// One group's share of a launch, counted as if its layer were alone.
struct Turn {
    uint layer, group;
    uint first, last;  // trips; they are equal if the layer has none in this launch
};

// The launch's range counts the trips of the leading layer: the top one, going `downwards`.
inline Turn turn_of(LaunchRange range, Stack stack, uint group, bool downwards) {
    const uint index = range.first_group + group;
    uint layer = 0;  // by counting, since a GPU has no instruction that divides integers
    for (uint above = 1; above < MAX_LAYERS; above++) layer += index >= above * stack.groups;
    const uint delay = (downwards ? stack.top - layer : layer) * stack.lag;
    const uint first = stack.first + delay, last = stack.last + delay;
    return Turn{layer, index - layer * stack.groups, clamp(range.first, first, last) - delay,
                clamp(range.last, first, last) - delay};
}
