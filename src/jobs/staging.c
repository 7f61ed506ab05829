#include "jobs/staging.h"

#include "base/crc32.h"
#include "base/names.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#define STAGING_PREFIX ".retensor-staging-"
#define OLD_SUFFIX ".retensor-old"

/* A live run has its lock in place within moments of making its folder. */
#define SECONDS_TO_LOCK 600

typedef struct staging_name {
    char text[sizeof STAGING_PREFIX "01234567-XXXXXX"];
} staging_name;

/* How the folders of runs to this destination are named. */
static staging_name name_for(const rt_destination *destination, const char *ending)
{
    const char *base = rt_path_base(destination->path);
    staging_name name;
    snprintf(name.text, sizeof name.text, STAGING_PREFIX "%08x-%.6s",
             rt_crc32(0, base, strlen(base)), ending);
    return name;
}

static bool is_dead(const char *folder, const char *lock_path)
{
    int lock = open(lock_path, O_RDWR | O_CLOEXEC | O_NOFOLLOW);
    if (lock < 0) {
        struct stat info;
        return errno == ENOENT && lstat(folder, &info) == 0 &&
               time(NULL) - info.st_mtime > SECONDS_TO_LOCK;
    }
    bool dead = flock(lock, LOCK_EX | LOCK_NB) == 0;
    close(lock);
    return dead;
}

rt_status rt_staging_sweep(const rt_destination *destination, bool only_own, rt_arena *arena,
                           rt_error *err)
{
    staging_name own = name_for(destination, "");
    const char *prefix = only_own ? own.text : STAGING_PREFIX;
    rt_listing parent;
    rt_status status = rt_folder_list(arena, destination->parent, &parent, err);
    if (status != RT_OK) /* The parent may not exist yet, or allow writing only. */
        return status == RT_ERR_IO ? RT_OK : status;
    for (size_t i = 0; i < parent.count; i++) {
        const rt_listed *item = &parent.items[i];
        if (!rt_starts_with(item->name, prefix))
            continue;
        const char *lock = rt_path_join(arena, item->path, "lock", err);
        const char *doomed = rt_arena_format(arena, err, "%s-", item->path);
        if (!lock || !doomed)
            return RT_ERR_NOMEM;
        /* Where locks do not reach across machines, the owner may be alive after all. Renaming
         * first makes it fail, instead of committing a folder that is half removed. */
        if (is_dead(item->path, lock) && rename(item->path, doomed) == 0)
            (void)rt_remove_tree(doomed, NULL);
    }
    return RT_OK;
}

/* Makes each folder of `path` that ends at a slash from `from` on, and lists those that are new. */
static rt_status make_folders(rt_staging *staging, const char *path, size_t from, bool are_parents,
                              rt_error *err)
{
    for (const char *slash = path + from; (slash = strchr(slash, '/')); slash++) {
        const char *folder = rt_arena_text(&staging->arena, path, (size_t)(slash - path), err);
        if (!folder)
            return RT_ERR_NOMEM;
        if (!*folder || access(folder, F_OK) == 0)
            continue;
        RT_TRY(are_parents ? rt_list_push(&staging->made_parents, folder, err)
                           : rt_list_push(&staging->made_folders, folder, err));
        if (mkdir(folder, 0777) != 0 && errno != EEXIST)
            return rt_fail_os(err, errno, "%s: cannot create the folder", folder);
    }
    return RT_OK;
}

static rt_status make_locked_folder(rt_staging *staging, const rt_destination *destination,
                                    const char *shown, rt_error *err)
{
    rt_arena *arena = &staging->arena;
    char *folder =
        rt_path_join(arena, destination->parent, name_for(destination, "XXXXXX").text, err);
    if (!folder)
        return RT_ERR_NOMEM;
    if (!mkdtemp(folder))
        return rt_fail_os(err, errno, "%s: cannot write in %s", shown, destination->parent);
    staging->folder = folder;
    staging->lock = -1;

    /* The lock gets its name only once it is held. Without locks, no sweep can take it either. */
    const char *unheld = rt_path_join(arena, folder, "locking", err);
    const char *held = rt_path_join(arena, folder, "lock", err);
    staging->content = rt_path_join(arena, folder, "output", err);
    if (!unheld || !held || !staging->content)
        return RT_ERR_NOMEM;
    staging->lock = open(unheld, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (staging->lock >= 0)
        (void)flock(staging->lock, LOCK_EX | LOCK_NB);
    if (staging->lock < 0 || rename(unheld, held) != 0)
        return rt_fail_os(err, errno, "%s: cannot write in %s", shown, destination->parent);
    return RT_OK;
}

rt_status rt_staging_begin(rt_staging *staging, const rt_destination *destination,
                           const rt_output *output, bool durable, rt_error *err)
{
    staging->durable = durable;
    RT_TRY(make_folders(staging, destination->path, 0, true, err));
    RT_TRY(make_locked_folder(staging, destination, output->destination, err));
    for (size_t i = 0; i < output->files.count; i++) {
        const rt_output_file *file = output->files.items[i];
        const char *path = file->name
                               ? rt_path_join(&staging->arena, staging->content, file->name, err)
                               : staging->content;
        if (!path)
            return RT_ERR_NOMEM;
        RT_TRY(make_folders(staging, path, strlen(staging->content), false, err));
        RT_TRY(rt_file_create(file->file, path, file->size, durable, err));
    }
    return RT_OK;
}

rt_status rt_staging_flush(rt_staging *staging, const rt_output *output, rt_error *err)
{
    for (size_t i = 0; i < output->files.count; i++)
        RT_TRY(rt_file_finish(output->files.items[i]->file, err));
    for (size_t i = 0; staging->durable && i < staging->made_folders.count; i++)
        RT_TRY(rt_folder_sync(staging->made_folders.items[i], err));
    return RT_OK;
}

static bool lacks_rename_flags(void)
{
    return errno == EINVAL || errno == ENOSYS || errno == EOPNOTSUPP;
}

/* For file systems that cannot exchange two folders. A kill between the two renames leaves the old
 * checkpoint whole, under a name that no sweep removes. */
static rt_status replace_in_two_steps(rt_staging *staging, const char *path, rt_error *err)
{
    const char *aside = rt_arena_format(&staging->arena, err, "%s" OLD_SUFFIX, path);
    if (!aside)
        return RT_ERR_NOMEM;
    if (rename(path, aside) != 0)
        return rt_fail_os(err, errno, "%s: cannot move the old folder to %s", path, aside);
    if (rename(staging->content, path) != 0) {
        int cause = errno;
        bool restored = rename(aside, path) == 0;
        return rt_fail_os(err, cause, "%s: cannot put the output in place (the old one is at %s)",
                          path, restored ? path : aside);
    }
    (void)rename(aside, staging->content); /* To go with the staging folder. */
    return RT_OK;
}

static rt_status move_into_place(rt_staging *staging, const rt_destination *destination,
                                 rt_error *err)
{
    const char *from = staging->content, *to = destination->path;
    bool replaces_folder =
        destination->occupant == RT_OCCUPANT_CHECKPOINT && staging->made_folders.count;
    unsigned flags = replaces_folder                             ? RENAME_EXCHANGE
                     : destination->occupant == RT_OCCUPANT_NONE ? RENAME_NOREPLACE
                                                                 : 0;
    if (renameat2(AT_FDCWD, from, AT_FDCWD, to, flags) == 0)
        return RT_OK;
    if (lacks_rename_flags() && replaces_folder)
        return replace_in_two_steps(staging, to, err);
    if (lacks_rename_flags() && rename(from, to) == 0)
        return RT_OK;
    return rt_fail_os(err, errno, "%s: cannot put the output in place", to);
}

rt_status rt_staging_commit(rt_staging *staging, const rt_destination *destination, rt_error *err)
{
    RT_TRY(move_into_place(staging, destination, err));
    size_t new_parents = staging->made_parents.count;
    staging->made_parents.count = 0;
    if (!staging->durable)
        return RT_OK;
    for (size_t i = 0; i < new_parents; i++) {
        const char *above =
            rt_path_join(&staging->arena, staging->made_parents.items[i], "..", err);
        RT_TRY(above ? rt_folder_sync(above, err) : RT_ERR_NOMEM);
    }
    return rt_folder_sync(destination->parent, err);
}

void rt_staging_end(rt_staging *staging)
{
    if (staging->folder) {
        /* The lock goes last, so that a kill in the middle leaves something that a sweep knows; and
         * it is closed first, since NFS cannot remove an open file. */
        if (staging->content)
            (void)rt_remove_tree(staging->content, NULL);
        if (staging->lock >= 0)
            close(staging->lock);
        (void)rt_remove_tree(staging->folder, NULL);
    }
    for (size_t i = staging->made_parents.count; i--;)
        (void)rmdir(staging->made_parents.items[i]);
    free((void *)staging->made_parents.items);
    free((void *)staging->made_folders.items);
    rt_arena_free(&staging->arena);
    *staging = (rt_staging){0};
}
