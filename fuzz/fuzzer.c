/* The entry points that libFuzzer calls. It leaves arguments that start with "--" alone. */
#include "fuzz.h"

#include "base/names.h"
#include "base/numbers.h"
#include "containers/pickle_opcodes.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#define OPTION "--target="

int LLVMFuzzerInitialize(const int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size);
size_t LLVMFuzzerCustomMutator(uint8_t *bytes, size_t size, size_t room, unsigned seed);
size_t LLVMFuzzerMutate(uint8_t *bytes, size_t size, size_t room);

static const fuzz_target *target;

int LLVMFuzzerInitialize(const int *argc, char ***argv)
{
    const char *first = *argc > 1 ? (*argv)[1] : "";
    for (size_t i = 0; rt_starts_with(first, OPTION) && (target = fuzz_target_at(i)); i++) {
        if (strcmp(target->name, first + strlen(OPTION)) == 0)
            return 0;
    }
    fputs("usage: fuzzer " OPTION "NAME [LIBFUZZER'S ARGUMENTS]; see fuzz/corpus/ for names\n",
          stderr);
    exit(2);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    fuzz_run(target, bytes, size);
    return 0;
}

/* A power of two, or next to one, and now and then negative. */
static int64_t edge_number(unsigned *seed)
{
    uint64_t number = (UINT64_C(1) << rand_r(seed) % 64) + (uint64_t)(rand_r(seed) % 3 - 1);
    return (int64_t)(rand_r(seed) % 8 ? number : -number);
}

/* Overflows need a huge number in an intact file, which changing single bytes seldom gives. This
 * replaces the next decimal number, or pickled small integer, after a random place. */
static size_t replace_number(uint8_t *bytes, size_t size, size_t room, unsigned *seed)
{
    size_t at = (size_t)rand_r(seed) % size, end, length = 10;
    while (at + 2 < size && !isdigit(bytes[at]) && bytes[at] != RT_OP_BININT1)
        at++;
    char number[24] = {(char)RT_OP_LONG1, 8};
    if (bytes[at] == RT_OP_BININT1) {
        end = RT_MIN(at + 2, size);
        rt_store_le(number + 2, 8, (uint64_t)edge_number(seed));
    } else {
        for (end = at; end < size && isdigit(bytes[end]);)
            end++;
        length = (size_t)snprintf(number, sizeof number, "%" PRId64, edge_number(seed));
    }
    if (at + length + size - end > room)
        return size;
    memmove(bytes + at + length, bytes + end, size - end);
    memcpy(bytes + at, number, length);
    return at + length + size - end;
}

size_t LLVMFuzzerCustomMutator(uint8_t *bytes, size_t size, size_t room, unsigned seed)
{
    return size && rand_r(&seed) % 3 == 0 ? replace_number(bytes, size, room, &seed)
                                          : LLVMFuzzerMutate(bytes, size, room);
}
