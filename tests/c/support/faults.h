/* Counting and failing allocations. Those inside Jansson, PCRE2 and zlib count too, where the
 * system has these as static libraries. */
#ifndef TESTS_SUPPORT_FAULTS_H
#define TESTS_SUPPORT_FAULTS_H

#include "support/check.h"

#include <stdbool.h>

/* How many allocations the program has asked for, on any thread. */
uint64_t allocation_count(void);

/* Makes allocation number `index` from now fail, counting from 0. */
void fail_allocation(uint64_t index);
/* The same, and every later one too. */
void fail_allocations_from(uint64_t index);

/* Stops failing, and tells whether the chosen allocation was reached. */
bool allocation_failed(void);

/* While `spare`, allocations are neither counted nor failed: for those of the test's own rig. */
void spare_allocations(bool spare);

/* Evaluates `call` with its first allocation failing, then its second, and so on, until it
 * succeeds. Each failure must be RT_ERR_NOMEM, and runs the statement that follows:
 *
 *     for_each_failed_allocation (rt_tensor_set_name(tensor, "w", &test_error))
 *         require(!rt_tensor_name(tensor));
 */
#define for_each_failed_allocation(call)                                                           \
    for (uint64_t fault_index = 0;                                                                 \
         (fail_allocation(fault_index), sweep_goes_on(call, fault_index, __FILE__, __LINE__));     \
         fault_index++)

bool sweep_goes_on(rt_status status, uint64_t index, const char *file, int line);

#endif
