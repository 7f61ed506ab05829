/* The header of an .npy file, after which the elements follow:
 *
 *   "\x93NUMPY", a major and a minor version
 *   the length of the text, in 2 bytes for version 1 and otherwise in 4
 *   {'descr': '<f4', 'fortran_order': False, 'shape': (3, 5), } and padding */
#ifndef RT_FORMATS_NUMPY_HEADER_H
#define RT_FORMATS_NUMPY_HEADER_H

#include "base/text.h"
#include "tensor/view.h"

enum {
    RT_NPY_HEAD_SIZE = 4096 /* Only the header of a record type needs more. */
};

typedef struct rt_npy_header {
    uint64_t size;
    rt_dtype dtype; /* RT_DTYPE_NONE for objects, strings, dates and records. */
    bool is_big_endian, is_fortran;
    int ndim;
    int64_t shape[RT_MAX_DIMS];
} rt_npy_header;

bool rt_npy_claims(const unsigned char *head, size_t size);

/* Reads the header from a file's first bytes, of which there are at most RT_NPY_HEAD_SIZE.
 * Messages name no file. */
rt_status rt_npy_parse(const unsigned char *head, size_t size, rt_npy_header *out, rt_error *err);

bool rt_npy_has_dtype(rt_dtype dtype);
/* Writes the header of a row-major array to the empty `out`, padded to 64 bytes. */
void rt_npy_write_header(rt_text *out, rt_dtype dtype, int ndim, const int64_t *shape);

#endif
