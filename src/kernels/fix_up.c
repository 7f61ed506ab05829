#include "kernels/bits.h"
#include "kernels/kernels.h"

RT_SPECIALISED void swap_bytes_of(size_t size, void *words, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        uint64_t reversed = __builtin_bswap64(rt_bits_at(words, i, size));
        rt_set_bits_at(words, i, size, reversed >> (64 - 8 * size));
    }
}

static void swap_bytes(size_t size, void *words, size_t count)
{
    if (size == 2)
        swap_bytes_of(2, words, count);
    else if (size == 4)
        swap_bytes_of(4, words, count);
    else if (size == 8)
        swap_bytes_of(8, words, count);
}

/* Flips the top bit of each run of `size` bytes. */
static void flip_signs(size_t size, unsigned char *bytes, size_t count)
{
    for (size_t i = 1; i <= count; i++)
        bytes[i * size - 1] ^= 0x80;
}

/* In these types zero has no sign, and the code that would be negative zero is NaN. */
static void negate_fnuz(unsigned char *codes, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        if (codes[i] & 0x7F)
            codes[i] ^= 0x80;
    }
}

static void negate_integers(size_t size, void *integers, size_t count)
{
    for (size_t i = 0; i < count; i++)
        rt_set_bits_at(integers, i, size, -rt_bits_at(integers, i, size));
}

/* Integers wrap. Booleans and e8m0 have no sign: a negated value casts back to the same code. */
static void negate(rt_dtype dtype, size_t size, void *words, size_t count)
{
    rt_dtype_kind kind = rt_dtype_traits_of(dtype)->kind;
    if (kind == RT_KIND_SIGNED || kind == RT_KIND_UNSIGNED)
        negate_integers(size, words, count);
    else if (dtype == RT_F8_E4M3FNUZ || dtype == RT_F8_E5M2FNUZ)
        negate_fnuz(words, count);
    else if (dtype != RT_BOOL && dtype != RT_F8_E8M0)
        flip_signs(size, words, count);
}

void rt_fix_up(rt_dtype dtype, unsigned fixups, void *elements, size_t count)
{
    bool is_complex = rt_dtype_traits_of(dtype)->kind == RT_KIND_COMPLEX;
    size_t size = rt_dtype_size(dtype), parts = is_complex ? 2 : 1;
    if (fixups & RT_FIXUP_BYTESWAP)
        swap_bytes(size / parts, elements, count * parts);
    if (fixups & RT_FIXUP_CONJUGATE && is_complex)
        flip_signs(size, elements, count);
    if (fixups & RT_FIXUP_NEGATE)
        negate(dtype, size / parts, elements, count * parts);
}
