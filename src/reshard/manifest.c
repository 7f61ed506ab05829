/* Each entry is a row of 64-bit words:
 *
 *     dtype, ndim, piece count, words of the name
 *     the name, padded with zeros
 *     the shape
 *     each piece's start and extent */
#include "reshard/manifest.h"

#include "base/numbers.h"

#include <string.h>

typedef struct heading {
    uint64_t dtype, ndim, piece_count, name_words;
} heading;

static const char *elsewhere_name(const rt_storage *storage)
{
    (void)storage;
    return "another rank";
}

rt_storage *rt_storage_elsewhere(void)
{
    static const rt_storage_ops ops = {.name = elsewhere_name};
    static rt_storage elsewhere = {.ops = &ops, .size = INT64_MAX};
    return &elsewhere;
}

rt_status rt_manifest_write(const rt_catalog *catalog, rt_text *out, rt_error *err)
{
    for (size_t i = 0; i < catalog->entries.count; i++) {
        const rt_entry *entry = catalog->entries.items[i];
        size_t name_size = strlen(entry->label.name) + 1;
        size_t dims_size = (size_t)entry->ndim * sizeof(int64_t);
        heading head = {entry->dtype, (uint64_t)entry->ndim, entry->piece_count,
                        rt_round_up(name_size, sizeof(int64_t)) / sizeof(int64_t)};
        rt_text_add(out, &head, sizeof head);
        rt_text_add(out, entry->label.name, name_size);
        rt_text_pad(out, '\0', sizeof(int64_t));
        rt_text_add(out, entry->shape, dims_size);
        for (size_t p = 0; p < entry->piece_count; p++) {
            rt_text_add(out, entry->pieces[p].start, dims_size);
            rt_text_add(out, entry->pieces[p].extent, dims_size);
        }
    }
    return rt_text_status(out, err);
}

typedef struct reader {
    const int64_t *next;
    size_t left;
} reader;

/* NULL if there are fewer. */
static const void *take_words(reader *read, uint64_t count)
{
    if (count > read->left)
        return NULL;
    read->next += count;
    read->left -= count;
    return read->next - count;
}

static rt_status garbled(int rank, rt_error *err)
{
    return rt_fail(err, RT_ERR_IO, "the list of tensors from rank %d arrived garbled", rank);
}

static rt_status read_entry(reader *read, int rank, rt_catalog *out, rt_error *err)
{
    const heading *head = take_words(read, sizeof *head / sizeof(int64_t));
    if (!head || !head->dtype || head->dtype >= RT_DTYPE_END || head->ndim > RT_MAX_DIMS)
        return garbled(rank, err);
    const char *name = take_words(read, head->name_words);
    const int64_t *shape = take_words(read, head->ndim);
    if (!name || !shape || !memchr(name, '\0', head->name_words * sizeof(int64_t)) ||
        head->piece_count > RT_MAX(read->left, 1))
        return garbled(rank, err);

    rt_entry *entry;
    RT_TRY(rt_catalog_add(out, &(rt_label){name}, (rt_dtype)head->dtype, (int)head->ndim, shape,
                          &entry, err));
    for (uint64_t p = 0; p < head->piece_count; p++) {
        const int64_t *box = take_words(read, 2 * head->ndim);
        if (!box)
            return garbled(rank, err);
        RT_TRY(rt_entry_add_piece(&out->arena, entry, box, box + head->ndim,
                                  &(rt_view){rt_storage_elsewhere()}, rank, err));
    }
    return RT_OK;
}

rt_status rt_manifest_read(const void *bytes, size_t size, int rank, rt_catalog *out, rt_error *err)
{
    for (reader read = {bytes, size / sizeof(int64_t)}; read.left;)
        RT_TRY(read_entry(&read, rank, out, err));
    return RT_OK;
}
