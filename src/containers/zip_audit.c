#include "containers/zip_audit.h"

/* Far smaller than its directory, since a distributed checkpoint has an archive for each chunk. */
typedef struct archive {
    rt_file *file;
    uint64_t offset, size;
    size_t count;
    rt_storage **storages;
} archive;

typedef RT_LIST(archive) roll;

static void release_roll(void *object)
{
    free(((roll *)object)->items);
}

rt_status rt_zip_enrol(rt_zip *zip, rt_catalog *catalog, rt_error *err)
{
    rt_arena *arena = &catalog->keeper->arena;
    roll *archives = rt_catalog_deferred(catalog, release_roll);
    if (!archives) {
        archives = rt_arena_alloc(arena, 1, sizeof *archives, err);
        RT_TRY(archives ? rt_catalog_defer(catalog, release_roll, archives, err) : RT_ERR_NOMEM);
    }
    zip->storages = rt_arena_alloc(arena, zip->count, sizeof *zip->storages, err);
    archive added = {zip->file, zip->offset, zip->size, zip->count, zip->storages};
    return zip->storages ? rt_list_push(archives, added, err) : RT_ERR_NOMEM;
}

static rt_status visit_members(const archive *known, const rt_zip *zip, rt_zip_member_fn visit,
                               void *context, rt_error *err)
{
    for (size_t i = 0; i < zip->count && i < known->count; i++) {
        const rt_zip_member *member = &zip->members[i];
        if (!member->crc || (known->storages[i] && known->storages[i]->piece_bytes))
            continue;
        RT_TRY(visit(context, zip, member, err));
    }
    return RT_OK;
}

rt_status rt_zip_visit_unused(const rt_catalog *catalog, rt_zip_member_fn visit, void *context,
                              rt_error *err)
{
    const roll *archives = rt_catalog_deferred(catalog, release_roll);
    rt_status status = RT_OK;
    for (size_t i = 0; status == RT_OK && archives && i < archives->count; i++) {
        const archive *known = &archives->items[i];
        rt_zip zip;
        status = rt_zip_open(&zip, known->file, known->offset, known->size, err);
        if (status == RT_OK)
            status = visit_members(known, &zip, visit, context, err);
        rt_zip_close(&zip);
    }
    return status;
}
