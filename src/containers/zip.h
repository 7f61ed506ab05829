/* ZIP archives in any range of a file: where each member's bytes lie, without reading them. */
#ifndef RT_CONTAINERS_ZIP_H
#define RT_CONTAINERS_ZIP_H

#include "catalog/catalog.h"

typedef struct rt_zip_member {
    const char *name;
    uint64_t header_offset; /* From the start of the archive. */
    uint64_t stored_size, size;
    uint32_t crc; /* torch.save can leave it out, so zero is never checked. */
    uint16_t method, flags;
} rt_zip_member;

enum {
    RT_ZIP_KEPT_BYTES = 2048
};

typedef struct rt_zip {
    rt_file *file;
    uint64_t offset, size;
    rt_zip_member *members; /* In the directory's order. */
    size_t count;
    rt_storage **storages; /* What each member became, if the archive is enrolled for an audit. */
    rt_map by_name;
    rt_arena arena;
    /* The two ends, which hold all the small parts of a small archive. */
    unsigned char head[RT_ZIP_KEPT_BYTES], tail[RT_ZIP_KEPT_BYTES];
} rt_zip;

/* Whether a file that starts like this is an archive. */
bool rt_zip_claims(const unsigned char *head, size_t size);
/* The name of its first member, not terminated; NULL if the head does not hold all of it. */
const char *rt_zip_first_name(const unsigned char *head, size_t size, size_t *length);

/* Reads the directory of the archive that fills a range of `file`. Close it even on failure. */
rt_status rt_zip_open(rt_zip *zip, rt_file *file, uint64_t offset, uint64_t size, rt_error *err);
void rt_zip_close(rt_zip *zip);

const rt_zip_member *rt_zip_find(const rt_zip *zip, const char *name);

/* Reads a member's first `size` bytes, and checks its CRC if that is all of it. */
rt_status rt_zip_read(const rt_zip *zip, const rt_zip_member *member, void *bytes, size_t size,
                      rt_error *err);

/* A member as storage that carries its CRC, and lives as long as the catalog's keeper. */
rt_status rt_zip_storage(const rt_zip *zip, const rt_zip_member *member, rt_catalog *catalog,
                         rt_storage **out, rt_error *err);

#endif
