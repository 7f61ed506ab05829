/* The kernels of each instruction set, as rows of one table. */
#ifndef RT_KERNELS_ISA_H
#define RT_KERNELS_ISA_H

#include "kernels/kernels.h"

enum {
    RT_LINE_BYTES = 64,    /* A cache line. */
    RT_VECTOR_ELEMENT = 8, /* The widest element that the copying kernels take. */
};

/* Transposes a square of elements whose rows are RT_LINE_BYTES long. */
typedef void (*rt_transpose_fn)(const char *from, int64_t from_stride, char *to, int64_t to_stride);

/* Packs every other element, and reads no byte after the last one that it copies. Returns how
 * many of the `count` it copied; the rest are the caller's. */
typedef size_t (*rt_gather_fn)(const char *from, char *to, size_t count);

/* Where an entry is NULL, the scalar cast or a plain copying loop serves. */
typedef struct rt_isa {
    const char *name;
    bool (*is_usable)(void); /* NULL if it always is. */

    /* By the other floating-point type. They need the mode of rt_float_mode_enter(). */
    rt_cast_fn to_f32[RT_DTYPE_END];
    rt_cast_fn from_f32[RT_DTYPE_END];

    /* By the size of an element. */
    rt_transpose_fn transpose[RT_VECTOR_ELEMENT + 1];
    rt_gather_fn gather_even[RT_VECTOR_ELEMENT + 1];
} rt_isa;

extern const rt_isa rt_isa_scalar;
extern const rt_isa rt_isa_avx2;
extern const rt_isa rt_isa_neon;

/* This architecture's rows, fastest first. The scalar row is the last, and NULL follows it. */
extern const rt_isa *const rt_isas[];

/* The first usable row, unless RETENSOR_ISA names another usable one. Chosen once. */
const rt_isa *rt_isa_chosen(void);

static inline rt_cast_fn rt_isa_to_f32(const rt_isa *isa, rt_dtype from)
{
    return isa->to_f32[from] ? isa->to_f32[from] : rt_isa_scalar.to_f32[from];
}

static inline rt_cast_fn rt_isa_from_f32(const rt_isa *isa, rt_dtype to)
{
    return isa->from_f32[to] ? isa->from_f32[to] : rt_isa_scalar.from_f32[to];
}

/* For the AVX2 row, from a file that any x86-64 processor can run. */
bool rt_cpu_has_avx2(void);

/* rt_cast() on a given row. */
bool rt_cast_with(const rt_isa *isa, rt_dtype from_dtype, const void *from, rt_dtype to_dtype,
                  void *to, size_t count);

/* rt_copy_strided() on a given row. */
void rt_copy_strided_with(const rt_isa *isa, int ndim, const int64_t *extent, size_t element_size,
                          const void *from, const int64_t *from_strides, void *to,
                          const int64_t *to_strides);

#endif
