/* Checks the AVX-512 detection of macOS against a mocked sysctl. .ci/compile runs it on Linux. */
#define _GNU_SOURCE
#undef NDEBUG
#include <assert.h>
#include <stdio.h>
#include <string.h>

static int mock_has_avx512;
static const char *mock_release;

static int sysctlbyname(const char *name, void *value, size_t *size, void *new_value,
                        size_t new_size) {
    assert(!new_value && !new_size);
    if (!strcmp(name, "kern.osrelease")) {
        snprintf(value, *size, "%s", mock_release);
    } else {
        assert(!strcmp(name, "hw.optional.avx512f") && *size == sizeof(int));
        *(int *)value = mock_has_avx512;
    }
    return 0;
}

#define __APPLE__ 1
#include "os/posix.c"

static bool is_detected(int has_avx512, const char *release) {
    mock_has_avx512 = has_avx512, mock_release = release;
    return fa_has_on_demand_avx512();
}

int main(void) {
    assert(is_detected(1, "21.3.0") && is_detected(1, "24.0.0"));
    assert(!is_detected(1, "21.2.0") && !is_detected(1, "19.6.0"));
    assert(!is_detected(0, "24.0.0"));
}
