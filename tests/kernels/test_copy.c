/* Strided copies on each instruction set, against a loop over single elements. */
#include "support.h"

#include "base/numbers.h"

enum {
    MAX_DIMS = 5,
    ARENA_BYTES = 1 << 20
};

typedef struct box {
    int ndim;
    int64_t size;
    int64_t extent[MAX_DIMS];
    int64_t from_strides[MAX_DIMS];
    int64_t to_strides[MAX_DIMS];
} box;

/* The bytes that a box covers on one side, and where among them its first element is. */
typedef struct span {
    int64_t bytes;
    int64_t origin;
} span;

static guarded source, target;
static char expected[ARENA_BYTES];

static span span_of(const box *b, const int64_t *strides)
{
    span s = {.bytes = b->size};
    for (int i = 0; i < b->ndim; i++) {
        int64_t reach = RT_MAX(b->extent[i] - 1, 0) * strides[i];
        s.bytes += reach < 0 ? -reach : reach;
        s.origin += reach < 0 ? -reach : 0;
    }
    return s;
}

static void copy_naively(const box *b, int dim, const char *from, char *to)
{
    if (dim == b->ndim) {
        memcpy(to, from, (size_t)b->size);
        return;
    }
    for (int64_t i = 0; i < b->extent[dim]; i++)
        copy_naively(b, dim + 1, from + i * b->from_strides[dim], to + i * b->to_strides[dim]);
}

/* Each side lies against one of its guard pages, and the destination's gaps must stay. */
static void check_copy(const rt_isa *isa, const box *b)
{
    span in = span_of(b, b->from_strides), out = span_of(b, b->to_strides);
    CHECK(in.bytes <= ARENA_BYTES && out.bytes <= ARENA_BYTES, "the box is too large");
    const char *from = random_below(4) ? source.end - in.bytes : source.start;
    char *to = random_below(4) ? target.end - out.bytes : target.start;
    memset(to, 0xA5, (size_t)out.bytes);
    memset(expected, 0xA5, (size_t)out.bytes);
    copy_naively(b, 0, from + in.origin, expected + out.origin);
    rt_copy_strided_with(isa, b->ndim, b->extent, (size_t)b->size, from + in.origin,
                         b->from_strides, to + out.origin, b->to_strides);
    CHECK(memcmp(to, expected, (size_t)out.bytes) == 0,
          "%s: %d dimensions, %d x %d ..., of %d bytes", isa->name, b->ndim, (int)b->extent[0],
          (int)b->extent[1], (int)b->size);
}

/* Nests the dimensions, at times out of order, with gaps or reversed. */
static void choose_strides(const box *b, int64_t *strides)
{
    int order[MAX_DIMS] = {0};
    bool shuffles = random_below(2);
    for (int i = 0; i < b->ndim; i++) {
        int64_t at = shuffles ? random_below(i + 1) : i;
        order[i] = order[at];
        order[at] = i;
    }
    int64_t stride = b->size * (random_below(4) ? 1 : 2 + random_below(2));
    for (int i = 0; i < b->ndim; i++) {
        strides[order[i]] = random_below(8) ? stride : -stride;
        stride = stride * b->extent[order[i]] + (random_below(4) ? 0 : random_below(20));
    }
}

static box random_box(void)
{
    static const int64_t longest[MAX_DIMS + 1] = {0, 600, 90, 20, 8, 5};
    box b = {.ndim = (int)random_below(MAX_DIMS + 1), .size = 1 << random_below(5)};
    for (int i = 0; i < b.ndim; i++)
        b.extent[i] = random_below(100) ? 1 + random_below(longest[b.ndim]) : 0;
    choose_strides(&b, b.from_strides);
    choose_strides(&b, b.to_strides);
    for (int i = 0; i < b.ndim; i++)
        b.from_strides[i] *= random_below(10) != 0;
    return b;
}

static void test_transposes(const rt_isa *isa, int64_t size)
{
    static const int64_t sides[] = {2, 7, 16, 31, 32, 64, 65, 128, 131, 300};
    for (size_t i = 0; i < RT_COUNT_OF(sides); i++) {
        for (size_t j = 0; j < RT_COUNT_OF(sides); j++) {
            int64_t rows = sides[i], columns = sides[j];
            check_copy(
                isa, &(box){2, size, {rows, columns}, {columns * size, size}, {size, rows * size}});
        }
    }
}

/* Dense, repeated and every-other-element rows, of every length around the kernels' widths. */
static void test_rows(const rt_isa *isa, int64_t size)
{
    for (int64_t length = 1; length * size <= 300; length++) {
        for (int64_t step = 0; step <= 2; step++)
            check_copy(isa, &(box){2, size, {3, length}, {701, step * size}, {333, size}});
    }
}

static void test_row(const rt_isa *isa)
{
    for (int64_t size = 1; size <= 8; size *= 2) {
        test_transposes(isa, size);
        test_rows(isa, size);
    }
    for (int i = 0; i < 8000; i++) {
        box b = random_box();
        check_copy(isa, &b);
    }
}

int main(void)
{
    source = guarded_new(ARENA_BYTES);
    target = guarded_new(ARENA_BYTES);
    fill_randomly(source.start, ARENA_BYTES);
    for_each_isa(test_row);
    return 0;
}
