#include "formats/numpy/header.h"

#include "base/numbers.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <string.h>

#define MAGIC "\x93NUMPY"

enum {
    MAGIC_SIZE = sizeof MAGIC - 1,
    ALIGNMENT = 64
};

static const char *const type_codes[RT_DTYPE_END] = {
    [RT_BOOL] = "b1", [RT_U8] = "u1",  [RT_I8] = "i1",  [RT_U16] = "u2",   [RT_I16] = "i2",
    [RT_U32] = "u4",  [RT_I32] = "i4", [RT_U64] = "u8", [RT_I64] = "i8",   [RT_F16] = "f2",
    [RT_F32] = "f4",  [RT_F64] = "f8", [RT_C64] = "c8", [RT_C128] = "c16",
};

bool rt_npy_claims(const unsigned char *head, size_t size)
{
    return size >= MAGIC_SIZE && memcmp(head, MAGIC, MAGIC_SIZE) == 0;
}

/* These move `*at` through terminated text, and give false if it is not as expected. */

static bool take(const char **at, const char *word)
{
    *at += strspn(*at, " \t\n");
    bool found = strncmp(*at, word, strlen(word)) == 0;
    *at += found ? strlen(word) : 0;
    return found;
}

static bool take_string(const char **at, char *out, size_t capacity)
{
    if (!take(at, "'") && !take(at, "\""))
        return false;
    const char *end = strchr(*at, (*at)[-1]);
    if (!end || (size_t)(end - *at) >= capacity)
        return false;
    memcpy(out, *at, (size_t)(end - *at));
    out[end - *at] = '\0';
    *at = end + 1;
    return true;
}

/* Counts dimensions past the limit without keeping them. Python 2 wrote an L after each size. */
static bool take_shape(const char **at, rt_npy_header *out)
{
    if (!take(at, "("))
        return false;
    for (out->ndim = 0; !take(at, ")"); out->ndim++) {
        char *end;
        errno = 0;
        int64_t size = strtoll(*at, &end, 10);
        if (!isdigit((unsigned char)**at) || errno)
            return false;
        out->shape[RT_MIN(out->ndim, RT_MAX_DIMS - 1)] = size;
        *at = end + (*end == 'L');
        if (!take(at, ",") && **at != ')')
            return false;
    }
    return true;
}

typedef struct fields {
    char descr[32];
    bool has_order, has_shape;
} fields;

/* A record type's description is a list, and nothing after its start matters. */
static bool take_fields(const char *at, fields *found, rt_npy_header *out)
{
    if (!take(&at, "{"))
        return false;
    while (!take(&at, "}")) {
        char key[16];
        bool valid = take_string(&at, key, sizeof key) && take(&at, ":");
        if (valid && strcmp(key, "descr") == 0) {
            if (take(&at, "["))
                return true;
            valid = take_string(&at, found->descr, sizeof found->descr);
        } else if (valid && strcmp(key, "fortran_order") == 0) {
            out->is_fortran = take(&at, "True");
            valid = found->has_order = out->is_fortran || take(&at, "False");
        } else {
            valid = found->has_shape = valid && strcmp(key, "shape") == 0 && take_shape(&at, out);
        }
        if (!valid || (!take(&at, ",") && *at != '}'))
            return false;
    }
    return *found->descr && found->has_order && found->has_shape;
}

static rt_status read_descr(const char *descr, rt_npy_header *out, rt_error *err)
{
    const char *code = descr + (*descr && strchr("<>|=", *descr));
    if (!*descr || (*code && strchr("OSUMm", *code)))
        return RT_OK;
    for (int dtype = 0; dtype < RT_DTYPE_END; dtype++) {
        if (type_codes[dtype] && strcmp(code, type_codes[dtype]) == 0)
            out->dtype = (rt_dtype)dtype;
    }
    if (!out->dtype)
        return rt_fail(err, RT_ERR_UNSUPPORTED, "has the dtype '%s', which %s", descr,
                       *code == 'V' ? "is raw bytes: NumPy does not record types such as bfloat16"
                                    : "retensor does not read");
    out->is_big_endian = *descr == '>' && rt_dtype_size(out->dtype) > 1;
    return rt_shape_check(out->dtype, out->ndim, out->shape, err);
}

rt_status rt_npy_parse(const unsigned char *head, size_t size, rt_npy_header *out, rt_error *err)
{
    *out = (rt_npy_header){0};
    if (!rt_npy_claims(head, size) || size < MAGIC_SIZE + 6)
        return rt_fail(err, RT_ERR_FORMAT, "has no .npy header, or a truncated one");
    int version = head[MAGIC_SIZE], width = version == 1 ? 2 : 4;
    if (version < 1 || version > 3)
        return rt_fail(err, RT_ERR_UNSUPPORTED, "has the unknown .npy version %d", version);
    size_t start = MAGIC_SIZE + 2 + (size_t)width;
    out->size = start + rt_load_le(head + MAGIC_SIZE + 2, width);

    char text[RT_NPY_HEAD_SIZE] = "";
    fields found = {""};
    memcpy(text, head + start, RT_MIN(out->size, size) - start);
    if (!take_fields(text, &found, out))
        return rt_fail(err, RT_ERR_FORMAT, "its .npy header is damaged or truncated");
    return read_descr(found.descr, out, err);
}

bool rt_npy_has_dtype(rt_dtype dtype)
{
    return type_codes[dtype] != NULL;
}

void rt_npy_write_header(rt_text *out, rt_dtype dtype, int ndim, const int64_t *shape)
{
    rt_text_put(out, MAGIC);
    rt_text_add_le(out, 2, 1);
    rt_text_add_le(out, 2, 0);
    size_t start = out->size;
    rt_text_format(out, "{'descr': '%c%s', 'fortran_order': False, 'shape': (",
                   rt_dtype_size(dtype) == 1 ? '|' : '<', type_codes[dtype]);
    for (int d = 0; d < ndim; d++)
        rt_text_format(out, "%s%" PRId64, d ? ", " : "", shape[d]);
    rt_text_put(out, ndim == 1 ? ",), } " : "), } ");
    rt_text_pad(out, ' ', ALIGNMENT);
    if (out->failed)
        return;
    out->bytes[out->size - 1] = '\n';
    rt_store_le(out->bytes + start - 2, 2, out->size - start);
}
