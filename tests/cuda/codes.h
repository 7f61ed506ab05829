/* Inputs that reach every case of a cast. */
#ifndef TESTS_CUDA_CODES_H
#define TESTS_CUDA_CODES_H

#include "kernels/bits.h"
#include "support/check.h"

enum {
    MOST_CODES = 1 << 16
};

/* Writes elements of `size` bytes with every pattern in their leading 16 bits, and returns how
 * many. The bits below are random in half of them, and zeros in the others, which makes ties. */
static inline size_t fill_with_codes(void *elements, size_t size)
{
    size_t count = size == 1 ? 256 : MOST_CODES, low_bits = size > 2 ? 8 * size - 16 : 0;
    uint64_t seed = 1;
    for (uint64_t i = 0; i < count; i++) {
        uint64_t noise = random_below(&seed, 1 << 24) << 24;
        noise |= random_below(&seed, 1 << 24);
        uint64_t low = random_below(&seed, 2) ? noise >> (48 - low_bits) : 0;
        rt_set_bits_at(elements, i, size, i << low_bits | low);
    }
    return count;
}

#endif
