/* The wire reader and writer, against bytes from the encoding's specification. */
#include "containers/protobuf.h"
#include "support/check.h"

#include <stdio.h>
#include <string.h>

static rt_wire_source source;

#define WIRE(bytes) rt_wire_in_memory(&source, "sample", bytes, sizeof(bytes) - 1)

static void fields_of_every_type_are_stepped_over(void **state)
{
    (void)state;
    rt_wire message = WIRE("\x08\x96\x01"
                           "\x12\x07testing"
                           "\x19"
                           "12345678"
                           "\x85\x01"
                           "1234");
    const uint64_t numbers[] = {1, 2, 3, 16}, starts[] = {3, 5, 13, 23}, ends[] = {3, 12, 21, 27};
    for (int i = 0; i < 4; i++) {
        rt_wire_field field;
        require_ok(rt_wire_next(&message, &field, &test_error));
        require(field.number == numbers[i] && field.value == (i ? 0 : 150));
        require(field.payload.at == starts[i] && field.payload.end == ends[i]);
    }
    require(message.at == message.end);
}

static rt_status collect(void *list, const rt_wire_field *field, rt_error *err)
{
    return rt_wire_get_integers(field, list, err);
}

static void repeated_integers_may_be_packed_or_negative(void **state)
{
    (void)state;
    rt_wire_integers list = {0};
    require_ok(rt_wire_each(WIRE("\x0a\x06\x03\x8e\x02\x9e\xa7\x05"
                                 "\x08\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01"),
                            collect, &list, &test_error));
    const int64_t wanted[] = {3, 270, 86942, -1};
    require(list.count == 4 && memcmp(list.items, wanted, sizeof wanted) == 0);
    free(list.items);
}

static rt_status enter(void *list, const rt_wire_field *field, rt_error *err)
{
    return rt_wire_enter(field, collect, list, err);
}

static void malformed_messages_are_refused(void **state)
{
    (void)state;
    rt_wire_integers list = {0};
#define REFUSED(bytes, words)                                                                      \
    require_error(rt_wire_each(WIRE(bytes), enter, &list, &test_error), RT_ERR_FORMAT, words)
    REFUSED("\x0a\x05\x08", "sample: truncated");
    REFUSED("\x0a\x80", "truncated");
    REFUSED("\x0a\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01", "truncated");
    REFUSED("\x0a\xff\xff\xff\xff\xff\xff\xff\xff\xff\x02", "more than 64 bits");
    REFUSED("\x0a\x02\x08\x80\x0a\x00", "past the end of its message");
    REFUSED("\x0a\x00\x0b", "byte 2: no field starts here");
    REFUSED("\x00\x00", "no field starts here");
    REFUSED("\x08\x01", "wrong type");
    require(!list.count);
}

static void the_writer_gives_the_shortest_form(void **state)
{
    (void)state;
    const char wanted[] = "\x08\x96\x01\x12\x07testing\x1a\x80\x80\x80\x80\x02";
    rt_text text = {0};
    rt_wire_put_integer(&text, 1, 150);
    rt_wire_put_string(&text, 2, "testing");
    rt_wire_put_head(&text, 3, 1 << 29);
    require(text.size == sizeof wanted - 1 && memcmp(text.bytes, wanted, text.size) == 0);
    require(rt_wire_field_size(3, 127) == 129 && rt_wire_field_size(16, 128) == 132);
    rt_text_free(&text);
}

static void strings_of_a_file_may_cross_its_window(void **state)
{
    (void)state;
    static char letters[9000];
    memset(letters, 'x', sizeof letters - 1);
    const size_t sizes[] = {4090, 10, 4096, 8999, 0, 1};
    rt_text text = {0};
    for (size_t i = 0; i < RT_COUNT_OF(sizes); i++)
        rt_wire_put_string(&text, 1, letters + sizeof letters - 1 - sizes[i]);
    const char *path = scratch_path("strings");
    FILE *out = fopen(path, "wb");
    require(out && fwrite(text.bytes, 1, text.size, out) == text.size && fclose(out) == 0);
    rt_text_free(&text);

    rt_fileset *files;
    rt_file *file;
    rt_arena arena = {0};
    require_ok(rt_fileset_new(&files, &test_error));
    require_ok(rt_file_open(files, path, &file, &test_error));
    rt_wire message = rt_wire_in_file(&source, file);
    for (size_t i = 0; i < RT_COUNT_OF(sizes); i++) {
        rt_wire_field field;
        const char *string;
        require_ok(rt_wire_next(&message, &field, &test_error));
        require_ok(rt_wire_get_string(&field, &arena, &string, &test_error));
        require(strspn(string, "x") == sizes[i] && !string[sizes[i]]);
    }
    rt_arena_free(&arena);
    rt_fileset_free(files);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(fields_of_every_type_are_stepped_over),
        cmocka_unit_test(repeated_integers_may_be_packed_or_negative),
        cmocka_unit_test(malformed_messages_are_refused),
        cmocka_unit_test(the_writer_gives_the_shortest_form),
        cmocka_unit_test(strings_of_a_file_may_cross_its_window),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
