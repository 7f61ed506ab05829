/* What the kernels' tests share. It needs libc alone, so that they cross-compile. */
#ifndef RT_TESTS_KERNELS_SUPPORT_H
#define RT_TESTS_KERNELS_SUPPORT_H

#include "base/error.h"
#include "kernels/bits.h"
#include "kernels/isa.h"

/* Ends the program unless `condition` holds. The rest is a printf message that names the case. */
#define CHECK(condition, ...) ((condition) ? (void)0 : fail(__FILE__, __LINE__, __VA_ARGS__))
_Noreturn void fail(const char *file, int line, const char *format, ...) RT_PRINTF(3, 4);

/* The same sequence in every run. */
uint64_t random_bits(void);
int64_t random_below(int64_t limit);
void fill_randomly(void *bytes, size_t size);

/* Memory between two pages that cannot be touched. It lasts until the program ends. */
typedef struct guarded {
    char *start;
    char *end;
} guarded;
guarded guarded_new(size_t size);

/* Sets a rounding mode of fenv.h, and whether subnormal inputs and results count as zero. */
void set_float_mode(int rounding, bool flush);
bool flushes_subnormals(void);

/* Runs `test` on each row that this processor can use, and prints which those were. */
void for_each_isa(void (*test)(const rt_isa *isa));

#endif
