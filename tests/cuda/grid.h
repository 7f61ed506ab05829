/* The kernel, run by the host. */
#ifndef TESTS_CUDA_GRID_H
#define TESTS_CUDA_GRID_H

#include "kernel.h"

/* Runs every thread of a grid, the last first, and returns the least overflow. */
uint64_t run_grid(const rt_cuda_table *table, unsigned block_count);

#endif
