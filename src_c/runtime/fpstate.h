/* Kernels run with round-to-nearest, subnormals enabled and traps disabled, whatever the caller has
 * set. The caller's modes and exception flags are restored afterwards. <fenv.h> has no
 * flush-to-zero control, and its calls take longer than a kernel does on a small array. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#if defined(__x86_64__)
#include <xmmintrin.h>

typedef uint32_t fa_fpstate;

#define FA_DEFAULT_MODES _MM_MASK_MASK /* every exception masked */

static inline fa_fpstate fa_enter_default_fpstate(void) {
    fa_fpstate saved = _mm_getcsr();
    if ((saved & ~_MM_EXCEPT_MASK) != FA_DEFAULT_MODES) _mm_setcsr(FA_DEFAULT_MODES);
    return saved;
}

static inline void fa_restore_fpstate(fa_fpstate saved) { _mm_setcsr(saved); }

/* On Intel cores, an operation that underflows takes about 100 cycles unless flush-to-zero is on.
 * This does not read MXCSR, which takes them 200 ns after a flag has changed. */
static inline void fa_set_flush_to_zero(bool flush) {
    _mm_setcsr(FA_DEFAULT_MODES | _MM_EXCEPT_INEXACT | (flush ? _MM_FLUSH_ZERO_ON : 0));
}

#elif defined(__aarch64__)

typedef struct {
    uint64_t modes, flags;
} fa_fpstate;

static inline fa_fpstate fa_enter_default_fpstate(void) {
    fa_fpstate saved;
    __asm__ volatile("mrs %0, fpcr\n\tmrs %1, fpsr"
                     : "=r"(saved.modes), "=r"(saved.flags)::"memory");
    if (saved.modes) __asm__ volatile("msr fpcr, xzr" ::: "memory");
    return saved;
}

static inline void fa_restore_fpstate(fa_fpstate saved) {
    if (saved.modes) __asm__ volatile("msr fpcr, %0" ::"r"(saved.modes) : "memory");
    __asm__ volatile("msr fpsr, %0" ::"r"(saved.flags) : "memory");
}

#else
#include <fenv.h>

typedef fenv_t fa_fpstate;

static inline fa_fpstate fa_enter_default_fpstate(void) {
    fa_fpstate saved;
    fegetenv(&saved);
    fesetenv(FE_DFL_ENV);
    return saved;
}

static inline void fa_restore_fpstate(fa_fpstate saved) { fesetenv(&saved); }

#endif

#if !defined(__x86_64__)
/* Other cores handle subnormals at full speed, and Arm's mode would flush the inputs too. */
static inline void fa_set_flush_to_zero(bool flush) { (void)flush; }
#endif
