/* CRC-32s, judged by zlib. */
#include "support/check.h"

#include "base/crc32.h"

#include <stdlib.h>
#include <zlib.h>

static void every_length_and_alignment_gives_zlibs_sum(void **state)
{
    (void)state;
    uint64_t seed = 1;
    for (size_t size = 0; size < 70000; size += size < 2100 ? 1 : 997) {
        size_t skipped = random_below(&seed, 64);
        unsigned char *bytes = malloc(skipped + size + !size); /* So that ASan guards its end. */
        require(bytes);
        for (size_t i = 0; i < size; i++)
            bytes[skipped + i] = (unsigned char)random_below(&seed, 256);
        uint32_t before = (uint32_t)random_below(&seed, UINT32_MAX);
        uint32_t after = rt_crc32(before, bytes + skipped, size);
        require(after == crc32_z(before, bytes + skipped, size));
        require(after == (rt_crc32_shift(before, size) ^ crc32_z(0, bytes + skipped, size)));
        free(bytes);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_length_and_alignment_gives_zlibs_sum)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
