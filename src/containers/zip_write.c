#include "containers/zip_write.h"

#include "base/crc32.h"
#include "base/numbers.h"
#include "containers/zip_records.h"

#include <string.h>

enum {
    VERSION_PLAIN = 20,
    VERSION_ZIP64 = 45,
    FIRST_DOS_DATE = 0x21, /* 1980-01-01, since output does not depend on the time. */
    EXTRA_PADDING = 0x4246 /* The id that PyTorch gives to its padding. */
};

typedef struct member {
    const char *name;
    uint64_t header_offset, size;
    uint32_t crc;
    bool is_wide; /* Whether its numbers go in zip64 fields. */
} member;

static void add_zeros(rt_text *out, size_t count)
{
    static const char zeros[RT_ZIP_ALIGNMENT];
    rt_text_add(out, zeros, count);
}

/* The fields that a local header and a directory entry have in common. */
static void add_description(rt_text *out, const member *m, size_t extra_size)
{
    rt_text_add_le(out, 2, m->is_wide ? VERSION_ZIP64 : VERSION_PLAIN);
    rt_text_add_le(out, 2, RT_ZIP_FLAG_UTF8);
    rt_text_add_le(out, 2, RT_ZIP_STORED);
    rt_text_add_le(out, 2, 0); /* The time of day. */
    rt_text_add_le(out, 2, FIRST_DOS_DATE);
    rt_text_add_le(out, 4, m->crc);
    rt_text_add_le(out, 4, m->is_wide ? UINT32_MAX : m->size);
    rt_text_add_le(out, 4, m->is_wide ? UINT32_MAX : m->size);
    rt_text_add_le(out, 2, strlen(m->name));
    rt_text_add_le(out, 2, extra_size);
}

/* Takes the first `count` of the size, the stored size and the offset. */
static void add_wide_numbers(rt_text *out, const member *m, size_t count)
{
    rt_text_add_le(out, 2, RT_ZIP_EXTRA_ZIP64);
    rt_text_add_le(out, 2, 8 * count);
    for (size_t i = 0; i < count; i++)
        rt_text_add_le(out, 8, i < 2 ? m->size : m->header_offset);
}

static void add_local_header(rt_text *out, const member *m)
{
    size_t extra_size = (m->is_wide ? 4 + 2 * 8 : 0) + 4;
    uint64_t end = m->header_offset + RT_ZIP_LOCAL_BYTES + strlen(m->name) + extra_size;
    size_t padding = rt_round_up(end, RT_ZIP_ALIGNMENT) - end;
    rt_text_put(out, RT_ZIP_LOCAL_SIGN);
    add_description(out, m, extra_size + padding);
    rt_text_put(out, m->name);
    if (m->is_wide)
        add_wide_numbers(out, m, 2);
    rt_text_add_le(out, 2, EXTRA_PADDING);
    rt_text_add_le(out, 2, padding);
    add_zeros(out, padding);
}

static void add_entry(rt_text *out, const member *m)
{
    rt_text_put(out, RT_ZIP_ENTRY_SIGN);
    rt_text_add_le(out, 2, VERSION_ZIP64);
    add_description(out, m, m->is_wide ? 4 + 3 * 8 : 0);
    add_zeros(out, 10); /* No comment, the first disk, and no attributes. */
    rt_text_add_le(out, 4, m->is_wide ? UINT32_MAX : m->header_offset);
    rt_text_put(out, m->name);
    if (m->is_wide)
        add_wide_numbers(out, m, 3);
}

static rt_status flush(rt_zip_writer *zip, rt_error *err)
{
    size_t size = zip->pending.size;
    RT_TRY(rt_text_status(&zip->pending, err));
    zip->pending.size = 0;
    if (!zip->file)
        return RT_OK;
    return rt_file_write(zip->file, zip->offset + zip->size - size, zip->pending.bytes, size, err);
}

rt_status rt_zip_add(rt_zip_writer *zip, const char *name, const rt_zip_content *content,
                     rt_error *err)
{
    if (strlen(name) > UINT16_MAX)
        return rt_fail(err, RT_ERR_LIMIT, "'%.60s...' is too long a name for a zip archive", name);
    uint32_t head_crc = rt_crc32(0, content->head, content->head_size);
    member m = {name, zip->size, content->head_size + content->body_size,
                rt_crc32_shift(head_crc, content->body_size) ^ content->body_crc};
    m.is_wide = m.size >= UINT32_MAX || m.header_offset >= UINT32_MAX;
    add_entry(&zip->directory, &m);
    zip->count++;

    size_t before = zip->pending.size;
    add_local_header(&zip->pending, &m);
    rt_text_add(&zip->pending, content->head, content->head_size);
    zip->size += zip->pending.size - before;
    if (content->body_size)
        RT_TRY(flush(zip, err));
    zip->size += content->body_size;
    return RT_OK;
}

static void add_wide_end(rt_text *out, uint64_t count, uint64_t size, uint64_t offset)
{
    rt_text_put(out, RT_ZIP_END64_SIGN);
    rt_text_add_le(out, 8, RT_ZIP_END64_BYTES - 12); /* What follows this field. */
    rt_text_add_le(out, 2, VERSION_ZIP64);
    rt_text_add_le(out, 2, VERSION_ZIP64);
    add_zeros(out, 8); /* Disk numbers. */
    rt_text_add_le(out, 8, count);
    rt_text_add_le(out, 8, count);
    rt_text_add_le(out, 8, size);
    rt_text_add_le(out, 8, offset);

    rt_text_put(out, RT_ZIP_LOCATOR_SIGN);
    add_zeros(out, 4);
    rt_text_add_le(out, 8, offset + size);
    rt_text_add_le(out, 4, 1); /* The number of disks. */
}

rt_status rt_zip_finish(rt_zip_writer *zip, rt_error *err)
{
    RT_TRY(rt_text_status(&zip->directory, err));
    rt_text *out = &zip->pending;
    uint64_t size = zip->directory.size, offset = zip->size, before = out->size;
    rt_text_add(out, zip->directory.bytes, size);
    if (zip->count >= UINT16_MAX || offset + size >= UINT32_MAX)
        add_wide_end(out, zip->count, size, offset);
    rt_text_put(out, RT_ZIP_END_SIGN);
    add_zeros(out, 4); /* Disk numbers. */
    rt_text_add_le(out, 2, RT_MIN(zip->count, UINT16_MAX));
    rt_text_add_le(out, 2, RT_MIN(zip->count, UINT16_MAX));
    rt_text_add_le(out, 4, RT_MIN(size, UINT32_MAX));
    rt_text_add_le(out, 4, RT_MIN(offset, UINT32_MAX));
    add_zeros(out, 2); /* No comment. */
    zip->size += out->size - before;
    return flush(zip, err);
}

void rt_zip_writer_free(rt_zip_writer *zip)
{
    rt_text_free(&zip->pending);
    rt_text_free(&zip->directory);
}
