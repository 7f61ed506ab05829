#include "grid.h"

uint64_t run_grid(const rt_cuda_table *table, unsigned block_count)
{
    uint64_t least = RT_CUDA_NO_OVERFLOW;
    for (unsigned block = block_count; block--;) {
        for (unsigned thread = RT_CUDA_THREADS; thread--;) {
            uint64_t overflow = rt_cuda_run_thread(table, block_count, block, thread);
            least = overflow < least ? overflow : least;
        }
    }
    return least;
}
