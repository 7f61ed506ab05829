/* Long JSON, parsed a part at a time, since a tree of a whole header would take twenty times its
 * size. Messages start with `origin`, a file's name. */
#ifndef RT_BASE_JSON_STREAM_H
#define RT_BASE_JSON_STREAM_H

#include "base/json.h"

typedef struct rt_json_cursor {
    const char *origin, *text;
    size_t size, at;
} rt_json_cursor;

/* `key` and `value` are borrowed for the call. Repeated keys are for `visit` to find. */
typedef rt_status (*rt_json_visitor)(void *context, const char *key, json_t *value, rt_error *err);
rt_status rt_json_each_member(rt_json_cursor object, rt_json_visitor visit, void *context,
                              rt_error *err);

/* Parses an object, but for the list under `key`: that is left at `*list`, whose `text` is NULL if
 * there is none. Release `*rest` with json_decref(), even after a failure. */
rt_status rt_json_parse_around(rt_json_cursor object, const char *key, json_t **rest,
                               rt_json_cursor *list, rt_error *err);
/* Gives NULL after the last. Release `*out` with json_decref(). */
rt_status rt_json_next_item(rt_json_cursor *list, json_t **out, rt_error *err);

#endif
