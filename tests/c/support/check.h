/* cmocka, and what the C tests share. */
#ifndef TESTS_SUPPORT_CHECK_H
#define TESTS_SUPPORT_CHECK_H

#include "retensor/error.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

#include <cmocka.h>

/* Pass `&test_error` to calls that the two checks below wrap. */
extern rt_error test_error;

/* cmocka leaves a failed test by longjmp() without declaring so; abort() tells the analyser. */
#define require(condition)                                                                         \
    ((condition) ? (void)0 : (fail_at(#condition, __FILE__, __LINE__), abort()))
#define require_ok(call)                                                                           \
    ((call) == RT_OK ? (void)0 : (fail_at(test_error.message, __FILE__, __LINE__), abort()))
/* The call must fail with `status`, and with `words` in its message. */
#define require_error(call, status, words) check_error(call, status, words, __FILE__, __LINE__)

void fail_at(const char *message, const char *file, int line);
void check_error(rt_status got, rt_status wanted, const char *words, const char *file, int line);

/* A number below `bound`, from a sequence that `*seed` determines. */
uint64_t random_below(uint64_t *seed, uint64_t bound);

/* A path in a folder that is removed when the program ends. It lasts as long. */
const char *scratch_path(const char *name);

#endif
