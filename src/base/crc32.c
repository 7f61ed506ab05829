#include "base/crc32.h"

#include "base/crc32_fold.h"

#include <libdeflate.h>
#include <pthread.h>

/* Polynomials over GF(2) are bit-reversed, as in the CRC itself: the top bit is x^0. */
#define POLYNOMIAL 0xedb88320u
#define X_TO_THE_0 0x80000000u
#define X_TO_THE_8 0x00800000u

/* powers[k][n] is x^(8 * n * 256^k). zlib's crc32_combine() multiplies once for each bit of the
 * length; a table for each byte makes a shift cheap enough to do for every row of a tensor. */
static uint32_t powers[8][256];
static pthread_once_t powers_once = PTHREAD_ONCE_INIT;

static uint32_t multiply(uint32_t a, uint32_t b)
{
    uint32_t product = 0;
    for (; a; a <<= 1) {
        product ^= b & -(a >> 31);
        b = (b >> 1) ^ (POLYNOMIAL & -(b & 1));
    }
    return product;
}

static void fill_powers(void)
{
    uint32_t step = X_TO_THE_8;
    for (int k = 0; k < 8; k++) {
        powers[k][0] = X_TO_THE_0;
        for (int n = 1; n < 256; n++)
            powers[k][n] = multiply(powers[k][n - 1], step);
        step = multiply(powers[k][255], step);
    }
}

uint32_t rt_crc32(uint32_t crc, const void *bytes, size_t size)
{
    unsigned char folded[RT_FOLD_BYTES];
    size_t done = rt_crc32_fold(crc, bytes, size, folded);
    if (done)
        crc = libdeflate_crc32(UINT32_MAX, folded, sizeof folded);
    return done < size ? libdeflate_crc32(crc, (const char *)bytes + done, size - done) : crc;
}

uint32_t rt_crc32_shift(uint32_t crc, uint64_t following)
{
    pthread_once(&powers_once, fill_powers);
    for (int k = 0; following; k++, following >>= 8)
        crc = multiply(powers[k][following & 0xff], crc);
    return crc;
}

uint32_t rt_crc32_of_zeros(uint64_t size)
{
    return ~rt_crc32_shift(0xffffffffu, size);
}

bool rt_crc32_passes(uint32_t found, uint32_t stored)
{
    return found == stored;
}
