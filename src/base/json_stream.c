#include "base/json_stream.h"

#include "base/json_guard.h"

#include <string.h>

static void skip_space(rt_json_cursor *in)
{
    while (in->at < in->size && in->text[in->at] && strchr(" \t\r\n", in->text[in->at]))
        in->at++;
}

static bool accept(rt_json_cursor *in, char mark)
{
    skip_space(in);
    bool found = in->at < in->size && in->text[in->at] == mark;
    in->at += found;
    return found;
}

static rt_status malformed(const rt_json_cursor *in, const char *complaint, rt_error *err)
{
    return rt_fail(err, RT_ERR_FORMAT, "%s: invalid JSON at byte %zu: %s", in->origin, in->at,
                   complaint);
}

static rt_status parse_value(rt_json_cursor *in, json_t **out, rt_error *err)
{
    json_error_t problem;
    size_t flags = JSON_DECODE_ANY | JSON_DISABLE_EOF_CHECK | JSON_REJECT_DUPLICATES;
    if (!rt_json_guarded_load(in->text + in->at, in->size - in->at, flags, out, &problem))
        return rt_fail(err, RT_ERR_NOMEM, "%s: out of memory", in->origin);
    in->at += (size_t)problem.position;
    return *out ? RT_OK : malformed(in, problem.text, err);
}

/* Finds the end of the list that was just opened. What lies inside is checked when it is parsed. */
static rt_status skip_list(rt_json_cursor *in, rt_json_cursor *list, rt_error *err)
{
    size_t first = in->at;
    bool quoted = false;
    for (size_t depth = 1; in->at < in->size; in->at++) {
        char next = in->text[in->at];
        in->at += quoted && next == '\\' && in->at + 1 < in->size;
        quoted ^= next == '"';
        depth += !quoted && next == '[';
        if (!quoted && next == ']' && !--depth) {
            *list = (rt_json_cursor){in->origin, in->text + first, in->at++ - first};
            return RT_OK;
        }
    }
    return malformed(in, "']' expected", err);
}

typedef struct walk {
    rt_json_visitor visit;
    void *context;
    const char *list_key; /* Or NULL. */
    rt_json_cursor *list;
} walk;

static rt_status visit_value(rt_json_cursor *in, const walk *job, const char *key, rt_error *err)
{
    if (job->list_key && strcmp(key, job->list_key) == 0 && accept(in, '['))
        return job->list->text ? malformed(in, "a key is repeated", err)
                               : skip_list(in, job->list, err);
    json_t *value;
    RT_TRY(parse_value(in, &value, err));
    rt_status status = job->visit(job->context, key, value, err);
    json_decref(value);
    return status;
}

static rt_status visit_member(rt_json_cursor *in, const walk *job, rt_error *err)
{
    json_t *key;
    RT_TRY(parse_value(in, &key, err));
    rt_status status = json_is_string(key) && accept(in, ':')
                           ? visit_value(in, job, json_string_value(key), err)
                           : malformed(in, "a key and ':' expected", err);
    json_decref(key);
    return status;
}

static rt_status visit_object(rt_json_cursor *in, const walk *job, rt_error *err)
{
    if (!accept(in, '{'))
        return malformed(in, "'{' expected", err);
    if (!accept(in, '}')) {
        do
            RT_TRY(visit_member(in, job, err));
        while (accept(in, ','));
        if (!accept(in, '}'))
            return malformed(in, "',' or '}' expected", err);
    }
    skip_space(in);
    return in->at == in->size ? RT_OK : malformed(in, "more text follows the object", err);
}

rt_status rt_json_each_member(rt_json_cursor object, rt_json_visitor visit, void *context,
                              rt_error *err)
{
    return visit_object(&object, &(walk){visit, context}, err);
}

typedef struct keeping {
    const rt_json_cursor *in;
    json_t *members;
} keeping;

static rt_status keep_member(void *context, const char *key, json_t *value, rt_error *err)
{
    const keeping *job = context;
    if (json_object_get(job->members, key))
        return malformed(job->in, "a key is repeated", err);
    if (json_object_set(job->members, key, value) != 0)
        return rt_fail(err, RT_ERR_NOMEM, "%s: out of memory", job->in->origin);
    return RT_OK;
}

rt_status rt_json_parse_around(rt_json_cursor object, const char *key, json_t **rest,
                               rt_json_cursor *list, rt_error *err)
{
    *list = (rt_json_cursor){0};
    *rest = json_object();
    if (!*rest)
        return rt_fail(err, RT_ERR_NOMEM, "%s: out of memory", object.origin);
    return visit_object(&object, &(walk){keep_member, &(keeping){&object, *rest}, key, list}, err);
}

rt_status rt_json_next_item(rt_json_cursor *list, json_t **out, rt_error *err)
{
    bool is_first = list->at == 0;
    *out = NULL;
    skip_space(list);
    if (list->at == list->size)
        return RT_OK;
    if (!is_first && !accept(list, ','))
        return malformed(list, "',' or ']' expected", err);
    return parse_value(list, out, err);
}
