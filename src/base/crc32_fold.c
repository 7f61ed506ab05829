#include "base/crc32_fold.h"

#if defined(__x86_64__)
#include <immintrin.h>

enum {
    VECTORS = RT_FOLD_BYTES / sizeof(__m512i),
    XOR_OF_THREE = 0x96 /* As a truth table. */
};

/* x^(2048 + 32) and x^(2048 - 32) modulo the polynomial, bit-reversed in 33 bits. They move the
 * earlier and the later half of a 16-byte lane on by one block. */
#define EARLIER_HALF 0x11542778a
#define LATER_HALF 0x1322d1430

__attribute__((target("avx512f,vpclmulqdq"))) static void
fold(uint32_t crc, const unsigned char *bytes, size_t size, unsigned char *folded)
{
    const __m512i factors = _mm512_broadcast_i32x4(_mm_set_epi64x(LATER_HALF, EARLIER_HALF));
    __m512i sums[VECTORS];
    for (size_t i = 0; i < VECTORS; i++)
        sums[i] = _mm512_loadu_si512(bytes + i * sizeof *sums);
    sums[0] = _mm512_xor_si512(sums[0], _mm512_maskz_set1_epi32(1, (int)~crc));

    for (size_t at = RT_FOLD_BYTES; at < size; at += RT_FOLD_BYTES) {
#pragma GCC unroll 4
        for (size_t i = 0; i < VECTORS; i++)
            sums[i] = _mm512_ternarylogic_epi64(_mm512_clmulepi64_epi128(sums[i], factors, 0x00),
                                                _mm512_clmulepi64_epi128(sums[i], factors, 0x11),
                                                _mm512_loadu_si512(bytes + at + i * sizeof *sums),
                                                XOR_OF_THREE);
    }
    for (size_t i = 0; i < VECTORS; i++)
        _mm512_storeu_si512(folded + i * sizeof *sums, sums[i]);
}
#endif

size_t rt_crc32_fold(uint32_t crc, const void *bytes, size_t size,
                     unsigned char folded[RT_FOLD_BYTES])
{
#if defined(__x86_64__)
    /* These also ask whether the operating system saves the wide registers. */
    if (size / RT_FOLD_BYTES >= 4 && __builtin_cpu_supports("avx512f") &&
        __builtin_cpu_supports("vpclmulqdq")) {
        size -= size % RT_FOLD_BYTES;
        fold(crc, bytes, size, folded);
        return size;
    }
#else
    (void)crc, (void)bytes, (void)size, (void)folded;
#endif
    return 0;
}
