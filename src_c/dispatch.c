/* Selects the backend. Compiled for the baseline instruction set, so it runs on any CPU of the
 * architecture. */
#include "elementwise/lookup_count.h"
#include "fastact.h"
#include "os/os.h"
#include "runtime/fpstate.h"
#include "runtime/scratch.h"

const fa_row_function fa_row_functions[FA_ROW_FUNCTION_COUNT] = {
#define ROW_FUNCTION(kernel, name, shape, doc, ...)                                                \
    {#kernel, name, doc, FA_SHAPE_##shape, {__VA_ARGS__}, NULL},
#define SPLIT_AXIS_FUNCTION ROW_FUNCTION
#define COMPOSED_FUNCTION(first_kernel_name, kernel, name, shape, doc, ...)                        \
    {#kernel, name, doc, FA_SHAPE_##shape, {__VA_ARGS__}, #first_kernel_name},
#include "rows.def"
};

_Thread_local size_t fa_lookup_count;

#if defined(__x86_64__)
#include <cpuid.h>

#define INSTRUCTION_SETS(ISA) ISA(avx512) ISA(avx2) ISA(scalar)

/* Whether the CPU has FMA, F16C and `features` (EBX of CPUID leaf 7), and the OS saves the
 * registers in xcr0_mask. GCC 12's __builtin_cpu_supports reports no features for an unknown
 * vendor. */
static bool has_cpu_features(unsigned features, unsigned xcr0_mask) {
    const unsigned baseline_features = bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C;
    unsigned eax, ebx, ecx, edx;
    if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx) || (ecx & baseline_features) != baseline_features)
        return false;
    __asm__ volatile("xgetbv" : "=a"(eax), "=d"(edx) : "c"(0));
    return (eax & xcr0_mask) == xcr0_mask && __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) &&
           (ebx & features) == features;
}

enum { YMM_STATE = 0x06, ZMM_STATE = 0xe6 }; /* in XCR0 */

static bool supports_avx2(void) { return has_cpu_features(bit_AVX2, YMM_STATE); }
static bool supports_avx512(void) {
#ifdef FA_AVX512_ON_AVX2 /* see tools/avx512_on_avx2.h */
    return supports_avx2();
#endif
    return has_cpu_features(bit_AVX2 | bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL,
                            fa_has_on_demand_avx512() ? YMM_STATE : ZMM_STATE);
}
#elif defined(__aarch64__)
#define INSTRUCTION_SETS(ISA) ISA(neon) ISA(scalar)

static bool supports_neon(void) { return true; }
#else
#define INSTRUCTION_SETS(ISA) ISA(scalar)
#endif

static bool supports_scalar(void) { return true; }

/* Each array holds the float32 function, then the float64 one. */
typedef struct {
    const char *name;
    bool (*is_supported)(void);
    void (*run_elementwise[2])(fa_elementwise_job *);
    bool (*run_contiguous[2])(const fa_contiguous_job *);
    void (*run_rows[2])(fa_row_job *);
    int (*find_invalid_parameter[2])(const fa_layout *, const fa_parameter *, int);
} backend;

#define BOTH_PRECISIONS(name, isa, ...)                                                            \
    fa_##name##_##isa##_32 __VA_ARGS__, fa_##name##_##isa##_64 __VA_ARGS__
#define DECLARE_BACKEND(isa)                                                                       \
    void BOTH_PRECISIONS(run_elementwise, isa, (fa_elementwise_job *)),                            \
        BOTH_PRECISIONS(run_rows, isa, (fa_row_job *));                                            \
    bool BOTH_PRECISIONS(run_contiguous, isa, (const fa_contiguous_job *));                        \
    int BOTH_PRECISIONS(find_invalid_parameter, isa,                                               \
                        (const fa_layout *, const fa_parameter *, int));
#define BACKEND_ENTRY(isa)                                                                         \
    {#isa,                                                                                         \
     supports_##isa,                                                                               \
     {BOTH_PRECISIONS(run_elementwise, isa, )},                                                    \
     {BOTH_PRECISIONS(run_contiguous, isa, )},                                                     \
     {BOTH_PRECISIONS(run_rows, isa, )},                                                           \
     {BOTH_PRECISIONS(find_invalid_parameter, isa, )}},

INSTRUCTION_SETS(DECLARE_BACKEND)
static const backend backends[] = {INSTRUCTION_SETS(BACKEND_ENTRY)};
static const backend *selected_backend;

/* Cached, because CPUID takes microseconds in a virtual machine. */
static const backend *available_backends[sizeof backends / sizeof *backends + 1];

const char *fa_get_available_isa(int index) {
    if (!available_backends[0]) {
        for (size_t i = 0, available_count = 0; i < sizeof backends / sizeof *backends; i++) {
            if (backends[i].is_supported()) available_backends[available_count++] = &backends[i];
        }
    }
    return available_backends[index] ? available_backends[index]->name : NULL;
}

void fa_select_isa(int index) { selected_backend = available_backends[index]; }

static int get_precision_index(const fa_layout *layout) {
    return layout->operand[FA_OUT].type == FA_F64;
}

bool fa_run_elementwise(fa_elementwise_job *job) {
    if (!fa_get_scratch()) return false;
    fa_fpstate saved = fa_enter_default_fpstate();
    selected_backend->run_elementwise[get_precision_index(&job->layout)](job);
    fa_restore_fpstate(saved);
    return true;
}

bool fa_run_contiguous(const fa_contiguous_job *job) {
    fa_fpstate saved = fa_enter_default_fpstate();
    bool valid = selected_backend->run_contiguous[job->type == FA_F64](job);
    fa_restore_fpstate(saved);
    return valid;
}

bool fa_run_rows(fa_row_job *job) {
    if (!fa_get_scratch()) return false;
    fa_fpstate saved = fa_enter_default_fpstate();
    selected_backend->run_rows[get_precision_index(&job->layout)](job);
    fa_restore_fpstate(saved);
    return true;
}

int fa_find_invalid_parameter(const fa_layout *layout, const fa_parameter *specs, int spec_count) {
    fa_fpstate saved = fa_enter_default_fpstate();
    int invalid_index = selected_backend->find_invalid_parameter[get_precision_index(layout)](
        layout, specs, spec_count);
    fa_restore_fpstate(saved);
    return invalid_index;
}
