/* The zip form of torch.save. Its members lie under one folder, whose name is arbitrary:
 *
 *   data.pkl    the object, in which a storage is a persistent id with a key
 *   data/KEY    that storage's bytes
 *   byteorder   "little" or "big"; absent from old files */
#include "formats/torch/internal.h"

#include "base/numbers.h"
#include "containers/zip_audit.h"

#include <inttypes.h>
#include <string.h>

static rt_status find_member(rt_torch_archive *archive, const char *prefix, const char *name,
                             const rt_zip_member **out, rt_error *err)
{
    const char *path =
        rt_arena_format(&archive->arena, err, "%s%s%s", archive->folder, prefix, name);
    *out = path ? rt_zip_find(&archive->zip, path) : NULL;
    return path ? RT_OK : RT_ERR_NOMEM;
}

static rt_status find_pickle(rt_torch_archive *archive, const rt_zip_member **out, rt_error *err)
{
    const rt_zip *zip = &archive->zip;
    *out = NULL;
    for (size_t i = 0; i < zip->count; i++) {
        const char *name = zip->members[i].name, *slash = strchr(name, '/');
        if (!slash || strcmp(slash, "/data.pkl") != 0)
            continue;
        if (*out)
            return rt_fail(err, RT_ERR_FORMAT, "%s: holds two checkpoints, %s and %s",
                           rt_file_name(archive->file), (*out)->name, name);
        *out = &zip->members[i];
        archive->folder = rt_arena_text(&archive->arena, name, (size_t)(slash + 1 - name), err);
    }
    if (!*out)
        return rt_fail(err, RT_ERR_FORMAT,
                       "%s: is a zip archive with no data.pkl, so torch.save did not write it; if "
                       "it has a checkpoint inside, unpack it first",
                       rt_file_name(archive->file));
    return archive->folder ? RT_OK : RT_ERR_NOMEM;
}

static rt_status refuse_torchscript(rt_torch_archive *archive, rt_error *err)
{
    const rt_zip_member *constants;
    RT_TRY(find_member(archive, "", "constants.pkl", &constants, err));
    if (constants)
        return rt_fail(err, RT_ERR_UNSUPPORTED,
                       "%s: is a TorchScript program, which retensor does not read; save "
                       "torch.jit.load(path).state_dict() instead",
                       rt_file_name(archive->file));
    return RT_OK;
}

static rt_status read_byte_order(rt_torch_archive *archive, rt_error *err)
{
    const rt_zip_member *member;
    RT_TRY(find_member(archive, "", "byteorder", &member, err));
    if (!member)
        return RT_OK;
    char order[8] = "";
    RT_TRY(rt_zip_read(&archive->zip, member, order, RT_MIN(member->size, sizeof order - 1), err));
    archive->is_big_endian = strcmp(order, "big") == 0;
    if (!archive->is_big_endian && strcmp(order, "little") != 0)
        return rt_fail(err, RT_ERR_FORMAT, "%s: its byte order is neither 'little' nor 'big'",
                       rt_file_name(archive->file));
    return RT_OK;
}

static rt_status check_pickle_size(const rt_torch_archive *archive, rt_error *err)
{
    RT_TRY(rt_limit_check(err, RT_LIMIT_PICKLE, archive->pickle_size, "%s: data.pkl is too large",
                          rt_file_name(archive->file)));
    uint64_t limit = RT_MAX(archive->catalog->origin.opts.max_expansion, RT_PICKLE_EXPANSION);
    uint64_t least_size = archive->is_item ? 1 : RT_LEAST_COUNTED_SIZE;
    uint64_t ratio = archive->pickle_size / RT_MAX(archive->zip.size, least_size);
    if (ratio < limit)
        return RT_OK;
    return rt_fail(err, RT_ERR_LIMIT,
                   "%s: data.pkl inflates to %" PRIu64 " bytes, above the limit of %" PRIu64
                   " times the archive; if that is intended, pass --max-expansion %" PRIu64,
                   rt_file_name(archive->file), archive->pickle_size, limit, ratio + 1);
}

static rt_status read_pickle(rt_torch_archive *archive, const rt_zip_member *member, rt_error *err)
{
    archive->pickle_size = member->size;
    RT_TRY(check_pickle_size(archive, err));
    void *bytes = rt_alloc(member->size, 1, err);
    if (!bytes)
        return RT_ERR_NOMEM;
    rt_status status = rt_zip_read(&archive->zip, member, bytes, member->size, err);
    if (status == RT_OK) {
        status = rt_pickle_parse(&archive->arena, bytes, member->size, &archive->root, NULL, err);
        if (status != RT_OK)
            rt_error_prefix(err, "%s: ", rt_file_name(archive->file));
    }
    free(bytes);
    return status;
}

static rt_status open_archive(rt_torch_archive *archive, uint64_t offset, uint64_t size,
                              rt_error *err)
{
    rt_file *file = archive->file;
    if (offset > rt_file_size(file) || size > rt_file_size(file) - offset)
        return rt_fail(err, RT_ERR_FORMAT,
                       "%s: truncated: an archive of %" PRIu64 " bytes at %" PRIu64
                       " lies past the end of its %" PRIu64 " bytes",
                       rt_file_name(file), size, offset, rt_file_size(file));
    unsigned char head[32];
    size_t head_size = RT_MIN(size, sizeof head);
    RT_TRY(rt_file_read(file, offset, head, head_size, err));
    if (rt_torch_is_legacy(head, head_size))
        return rt_torch_open_legacy(archive, offset, size, err);
    if (!rt_zip_claims(head, head_size))
        return rt_fail(err, RT_ERR_FORMAT, "%s: no torch.save archive starts at byte %" PRIu64,
                       rt_file_name(file), offset);

    const rt_zip_member *pickle;
    RT_TRY(rt_zip_open(&archive->zip, file, offset, size, err));
    RT_TRY(rt_zip_enrol(&archive->zip, archive->catalog, err));
    RT_TRY(find_pickle(archive, &pickle, err));
    RT_TRY(refuse_torchscript(archive, err));
    RT_TRY(read_byte_order(archive, err));
    return read_pickle(archive, pickle, err);
}

rt_status rt_torch_open(rt_catalog *catalog, rt_file *file, uint64_t offset, uint64_t size,
                        rt_torch_archive **out, rt_error *err)
{
    rt_torch_archive *archive = *out = rt_alloc(1, sizeof *archive, err);
    if (!archive)
        return RT_ERR_NOMEM;
    archive->catalog = catalog->keeper;
    archive->file = file;
    archive->is_item = size < rt_file_size(file);
    rt_status status = open_archive(archive, offset, size, err);
    if (status != RT_OK) {
        rt_torch_close(archive);
        *out = NULL;
    }
    return status;
}

void rt_torch_close(rt_torch_archive *archive)
{
    if (!archive)
        return;
    rt_zip_close(&archive->zip);
    rt_map_free(&archive->storages);
    rt_arena_free(&archive->arena);
    free(archive);
}

const rt_node *rt_torch_root(const rt_torch_archive *archive)
{
    return archive->root;
}

rt_status rt_torch_storage(rt_torch_archive *archive, const char *key, const char *name,
                           rt_storage **out, rt_error *err)
{
    *out = rt_map_get(&archive->storages, key);
    if (*out)
        return RT_OK;
    const rt_zip_member *member = NULL;
    if (archive->folder)
        RT_TRY(find_member(archive, "data/", key, &member, err));
    if (!member)
        return rt_fail(err, RT_ERR_FORMAT, "%s: tensor '%s': its storage '%s' is missing",
                       rt_file_name(archive->file), name, key);
    RT_TRY(rt_zip_storage(&archive->zip, member, archive->catalog, out, err));
    return rt_map_put(&archive->storages, key, *out, err);
}
