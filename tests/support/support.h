/* cmocka, and the helpers that most tests need. */
#ifndef TEST_SUPPORT_H
#define TEST_SUPPORT_H

#include <setjmp.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include <anegrad/base.h>

/* The exit status that CTest shows as skipped. */
enum { TEST_SKIPPED = 77 };

/* Unlike cmocka's own failures, this is known not to return, which static analysis needs. */
_Noreturn void fail_at(const char *file, int line, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
#define FAIL(...) fail_at(__FILE__, __LINE__, __VA_ARGS__)
#define REQUIRE(truth) ((truth) ? (void)0 : FAIL("%s is false", #truth))

#define assert_ok(call) ((call) == AG_OK ? (void)0 : FAIL("%s: %s", #call, ag_last_error()))

/* The call gives `status`, and its message holds each of the strings that follow. */
#define assert_fails(call, status, ...) \
    check_failure(__FILE__, __LINE__, (call), (status), (const char *const[]){__VA_ARGS__, NULL})
void check_failure(const char *file, int line, ag_status actual, ag_status expected,
                   const char *const *words);

/* |actual - expected| / |expected| in the L2 norm; infinite if anything is not finite. */
double relative_error(const float *actual, const float *expected, size_t count);

/* A path in a folder of this program's own. Both are gone when it exits. */
const char *scratch_path(const char *name);
/* Writes scratch_path(name), making its folders, and returns that path. */
const char *scratch_file(const char *name, const void *bytes, size_t size_bytes);
const char *scratch_text(const char *name, const char *text);

/* A file of the reference data that users do not have, or NULL: the test then skips. The folder is
 * $ANEGRAD_REFERENCE_DATA, or "shared" beside the checkout. */
const char *reference_path(const char *name);

/* Gives the process a locale with a decimal comma, or skips the test where none is installed.
 * Undo it with setlocale(LC_ALL, "C"). */
void use_decimal_comma(void);

#endif
