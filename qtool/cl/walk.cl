/* The walk of the reductions over blocks.
 *
 * A work-item visits `depth` vectors that lie `step` vectors apart; the host picks the step along
 * which the block changes least. It folds its values in registers, and hands them over with atomics
 * when the block changes. Maxima and integer sums come out the same in any order. */

typedef struct {
    uint step, depth;
} Walk;

#define FOR_WALK(start, walk, count) \
    for (uint item = get_global_id(0), left = walk.depth, \
              start = (item / walk.step * walk.step * walk.depth + item % walk.step) * WIDTH; \
         left && start < count; left--, start += walk.step * WIDTH)
