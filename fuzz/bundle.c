/* An input holds several files in the way that `tail -n +1` prints them, so that a mutation may
 * change the length of any one:
 *
 *   ==> NAME <==          the bytes of a file
 *   ==> NAME:MEMBER <==   a stored member of the zip archive NAME
 *   ==> NAME: <==         a safetensors header, which gets its length put in front
 *
 * Parts in a row with one NAME make one file. */
#include "fuzz.h"

#include "base/numbers.h"
#include "base/text.h"
#include "containers/zip_records.h"

#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define BEFORE_NAME "\n==> "
#define AFTER_NAME " <==\n"
#define MARK_SIZE 5

typedef struct packed_file {
    const char *name;
    rt_text content, directory;
    uint64_t member_count;
} packed_file;

const char *path_of(trial *t, const char *name)
{
    const char *path = rt_path_join(&t->arena, t->folder, name, &t->err);
    if (!path)
        broken("the harness has memory", t->err.message);
    return path;
}

bool put_file(trial *t, const char *name, const void *bytes, size_t size)
{
    if (!rt_path_stays_inside(name))
        return false;
    char *path = (char *)path_of(t, name);
    for (char *slash = path + strlen(t->folder); (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        (void)mkdir(path, 0700); /* If it matters, open() fails too. */
        *slash = '/';
    }
    int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC, 0600);
    if (fd < 0)
        return false;
    bool is_written = !size || write(fd, bytes, size) == (ssize_t)size;
    return close(fd) == 0 && is_written;
}

/* `fields` is where the record's two sizes start, which its name's length follows. */
static void add_record(rt_text *text, unsigned char *record, size_t record_size, size_t fields,
                       const char *name, size_t size)
{
    rt_store_le(record + fields, 4, size);
    rt_store_le(record + fields + 4, 4, size);
    rt_store_le(record + fields + 8, 2, strlen(name));
    rt_text_add(text, record, record_size);
    rt_text_put(text, name);
}

static void add_part(packed_file *file, const char *member, const char *bytes, size_t size)
{
    if (member && *member) {
        unsigned char local[RT_ZIP_LOCAL_BYTES] = RT_ZIP_LOCAL_SIGN;
        unsigned char entry[RT_ZIP_ENTRY_BYTES] = RT_ZIP_ENTRY_SIGN;
        rt_store_le(entry + 42, 4, file->content.size);
        add_record(&file->content, local, sizeof local, 18, member, size);
        add_record(&file->directory, entry, sizeof entry, 20, member, size);
        file->member_count++;
    } else if (member) {
        rt_text_add_le(&file->content, 8, size);
    }
    rt_text_add(&file->content, bytes, size);
}

static void finish_file(trial *t, packed_file *file)
{
    if (file->member_count) {
        unsigned char end[RT_ZIP_END_BYTES] = RT_ZIP_END_SIGN;
        rt_store_le(end + 10, 2, file->member_count);
        rt_store_le(end + 12, 4, file->directory.size);
        rt_store_le(end + 16, 4, file->content.size);
        rt_text_add(&file->content, file->directory.bytes, file->directory.size);
        rt_text_add(&file->content, end, sizeof end);
    }
    if (file->name)
        put_file(t, file->name, file->content.bytes, file->content.size);
    rt_text_free(&file->content);
    rt_text_free(&file->directory);
    *file = (packed_file){0};
}

static const char *find_mark(const char *from, const char *end, const char *mark)
{
    const char *found = memmem(from, (size_t)(end - from), mark, MARK_SIZE);
    return found ? found : end;
}

void unpack(trial *t, const char *first_name)
{
    const char *end = t->bytes + t->size, *at = find_mark(t->bytes, end, BEFORE_NAME);
    if (at > t->bytes)
        put_file(t, first_name, t->bytes, (size_t)(at - t->bytes));
    packed_file file = {0};
    while (at < end) {
        const char *start = at + MARK_SIZE, *stop = find_mark(start, end, AFTER_NAME);
        char *name = rt_arena_text(&t->arena, start, (size_t)(stop - start), &t->err);
        if (!name || stop == end)
            break;
        char *member = strchr(name, ':');
        if (member)
            *member++ = '\0';
        if (file.name && strcmp(file.name, name) != 0)
            finish_file(t, &file);
        file.name = name;
        start = stop + MARK_SIZE;
        at = find_mark(start, end, BEFORE_NAME);
        add_part(&file, member, start, (size_t)(at - start));
    }
    finish_file(t, &file);
}
