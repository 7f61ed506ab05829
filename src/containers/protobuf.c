#include "containers/protobuf.h"

#include "base/json.h"
#include "base/numbers.h"

#include <inttypes.h>
#include <string.h>

#define LONGEST_VARINT 10

rt_wire rt_wire_in_memory(rt_wire_source *source, const char *name, const void *bytes, size_t size)
{
    *source = (rt_wire_source){.name = name, .size = size, .window = bytes, .window_size = size};
    return (rt_wire){source, 0, size};
}

rt_wire rt_wire_in_file(rt_wire_source *source, rt_file *file)
{
    *source = (rt_wire_source){rt_file_name(file), file, rt_file_size(file), source->buffer};
    return (rt_wire){source, 0, source->size};
}

rt_status rt_wire_read(rt_wire wire, void *bytes, rt_error *err)
{
    rt_wire_source *source = wire.source;
    size_t size = wire.end - wire.at;
    if (wire.at < source->window_start || wire.end > source->window_start + source->window_size) {
        if (size > sizeof source->buffer)
            return rt_file_read(source->file, wire.at, bytes, size, err);
        size_t ahead = RT_MIN(sizeof source->buffer, source->size - wire.at);
        source->window_size = 0;
        RT_TRY(rt_file_read(source->file, wire.at, source->buffer, ahead, err));
        source->window_start = wire.at;
        source->window_size = ahead;
    }
    memcpy(bytes, source->window + (wire.at - source->window_start), size);
    return RT_OK;
}

static rt_status malformed(const rt_wire *wire, const char *complaint, rt_error *err)
{
    return rt_fail(err, RT_ERR_FORMAT, "%s: damaged at byte %" PRIu64 ": %s", wire->source->name,
                   wire->at, complaint);
}

static rt_status overrun(const rt_wire *wire, rt_error *err)
{
    if (wire->end < wire->source->size)
        return malformed(wire, "a field runs past the end of its message", err);
    return rt_fail(err, RT_ERR_FORMAT,
                   "%s: truncated: the field at byte %" PRIu64 " runs past the end of its %" PRIu64
                   " bytes; the download or copy is incomplete",
                   wire->source->name, wire->at, wire->end);
}

static rt_status read_varint(rt_wire *wire, uint64_t *out, rt_error *err)
{
    unsigned char bytes[LONGEST_VARINT];
    size_t size = RT_MIN(sizeof bytes, wire->end - wire->at);
    RT_TRY(rt_wire_read((rt_wire){wire->source, wire->at, wire->at + size}, bytes, err));
    *out = 0;
    for (size_t i = 0; i < size; i++) {
        if (i == LONGEST_VARINT - 1 && bytes[i] > 1)
            return malformed(wire, "a number has more than 64 bits", err);
        *out |= (uint64_t)(bytes[i] & 0x7f) << (7 * i);
        if (bytes[i] < 0x80) {
            wire->at += i + 1;
            return RT_OK;
        }
    }
    return overrun(wire, err);
}

rt_status rt_wire_next(rt_wire *message, rt_wire_field *out, rt_error *err)
{
    const rt_wire start = *message;
    uint64_t key, size = 0;
    RT_TRY(read_varint(message, &key, err));
    *out = (rt_wire_field){key >> 3, (rt_wire_type)(key & 7)};
    if (!out->number)
        return malformed(&start, "no field starts here", err);
    if (out->type == RT_WIRE_VARINT)
        RT_TRY(read_varint(message, &out->value, err));
    else if (out->type == RT_WIRE_BYTES)
        RT_TRY(read_varint(message, &size, err));
    else if (out->type == RT_WIRE_FIXED64 || out->type == RT_WIRE_FIXED32)
        size = out->type == RT_WIRE_FIXED64 ? 8 : 4;
    else
        return malformed(&start, "no field starts here", err);
    if (size > message->end - message->at)
        return overrun(&start, err);
    out->payload = (rt_wire){message->source, message->at, message->at + size};
    message->at += size;
    return RT_OK;
}

rt_status rt_wire_each(rt_wire message, rt_wire_visitor visit, void *context, rt_error *err)
{
    while (message.at < message.end) {
        rt_wire_field field;
        RT_TRY(rt_wire_next(&message, &field, err));
        RT_TRY(visit(context, &field, err));
    }
    return RT_OK;
}

static rt_status require_type(const rt_wire_field *field, rt_wire_type type, rt_error *err)
{
    return field->type == type ? RT_OK
                               : malformed(&field->payload, "a field has the wrong type", err);
}

rt_status rt_wire_enter(const rt_wire_field *field, rt_wire_visitor visit, void *context,
                        rt_error *err)
{
    RT_TRY(require_type(field, RT_WIRE_BYTES, err));
    return rt_wire_each(field->payload, visit, context, err);
}

rt_status rt_wire_get_payload(const rt_wire_field *field, rt_wire *out, rt_error *err)
{
    *out = field->payload;
    return require_type(field, RT_WIRE_BYTES, err);
}

rt_status rt_wire_get_integer(const rt_wire_field *field, int64_t *out, rt_error *err)
{
    *out = (int64_t)field->value;
    return require_type(field, RT_WIRE_VARINT, err);
}

rt_status rt_wire_get_integers(const rt_wire_field *field, rt_wire_integers *out, rt_error *err)
{
    if (field->type == RT_WIRE_VARINT)
        return rt_list_push(out, (int64_t)field->value, err);
    RT_TRY(require_type(field, RT_WIRE_BYTES, err));
    for (rt_wire packed = field->payload; packed.at < packed.end;) {
        uint64_t value;
        RT_TRY(read_varint(&packed, &value, err));
        RT_TRY(rt_list_push(out, (int64_t)value, err));
    }
    return RT_OK;
}

rt_status rt_wire_get_string(const rt_wire_field *field, rt_arena *arena, const char **out,
                             rt_error *err)
{
    RT_TRY(require_type(field, RT_WIRE_BYTES, err));
    size_t size = field->payload.end - field->payload.at;
    char *string = rt_arena_alloc(arena, size + 1, 1, err);
    if (!string)
        return RT_ERR_NOMEM;
    RT_TRY(rt_wire_read(field->payload, string, err));
    if (strlen(string) != size || !rt_is_utf8(string))
        return malformed(&field->payload, "a name is not text in UTF-8", err);
    *out = string;
    return RT_OK;
}

static void put_varint(rt_text *text, uint64_t value)
{
    for (; value >= 0x80; value >>= 7)
        rt_text_add_le(text, 1, value | 0x80);
    rt_text_add_le(text, 1, value);
}

static uint64_t varint_size(uint64_t value)
{
    return value < 0x80 ? 1 : 1 + varint_size(value >> 7);
}

void rt_wire_put_integer(rt_text *text, unsigned number, int64_t value)
{
    put_varint(text, number << 3 | RT_WIRE_VARINT);
    put_varint(text, (uint64_t)value);
}

void rt_wire_put_head(rt_text *text, unsigned number, uint64_t size)
{
    put_varint(text, number << 3 | RT_WIRE_BYTES);
    put_varint(text, size);
}

void rt_wire_put_string(rt_text *text, unsigned number, const char *string)
{
    rt_wire_put_head(text, number, strlen(string));
    rt_text_put(text, string);
}

uint64_t rt_wire_field_size(unsigned number, uint64_t size)
{
    return varint_size(number << 3) + varint_size(size) + size;
}
