/* The entry points that libFuzzer calls. It leaves arguments that start with "--" alone. */
#include "fuzz.h"

#include "base/names.h"

#include <stdio.h>
#include <string.h>

#define OPTION "--target="

int LLVMFuzzerInitialize(const int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size);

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
