/* Instantiates the kernel loop for each function of one family (one header of activations/).
 * setup.py compiles this file once per family, with flags such as -DFA_FAMILY=gelu
 * -DFA_BUILDS_gelu=~,KEEP, so that editing one family does not rebuild the others. */
#include "elementwise/loop.h"

#include STRINGIFY(activations/FA_FAMILY.h)

/* The static constants are tentative definitions: null unless the family's header defines them. */
#define KERNEL(f, parameter_count, has_second_factor, final_factor)                                \
    static const shortcut f##_shortcut, f##_next_shortcut;                                         \
    static const range f##_range;                                                                  \
    static zero_grad_predicate *const f##_zero_grad_region;                                        \
    static scaled_float_op *const f##_overflow_path;                                               \
    INLINE vec f##_op(OP_OPERANDS) { return CALL_##parameter_count(f); }                           \
    void BACKEND(f##_kernel)(const kernel_args *args, ptrdiff_t count) {                           \
        const kernel_traits traits = {f##_op,                                                      \
                                      f##_shortcut,                                                \
                                      f##_next_shortcut,                                           \
                                      f##_range,                                                   \
                                      f##_zero_grad_region,                                        \
                                      f##_overflow_path,                                           \
                                      has_second_factor,                                           \
                                      final_factor};                                               \
        if (parameter_count && args->has_array_parameters) {                                       \
            run_kernel_loop(args, count, traits, parameter_count);                                 \
        } else {                                                                                   \
            run_kernel_loop(args, count, traits, 0);                                               \
        }                                                                                          \
    }

/* IF_BUILT(family) expands to KEEP if FA_BUILDS_family is defined as `~,KEEP`, and otherwise to
 * DROP. */
#define SECOND_ARGUMENT(first, second, ...) second
#define EXPAND_SECOND_ARGUMENT(...) SECOND_ARGUMENT(__VA_ARGS__)
#define IF_BUILT(family) EXPAND_SECOND_ARGUMENT(FA_BUILDS_##family, DROP, ~)
#define KEEP(...) __VA_ARGS__
#define DROP(...)

#define VALUE_AND_GRAD_KERNELS(f, parameter_count, spec)                                           \
    KERNEL(f, parameter_count, false, 0)                                                           \
    KERNEL(f##_grad, parameter_count, spec.gated_unit != NULL, spec.grad_factor)
#define ACTIVATION(name, family, f, parameter_count, ...)                                          \
    IF_BUILT(family)(VALUE_AND_GRAD_KERNELS(f, parameter_count, fa_activations[FA_ID_##name]))
#define INTERNAL_KERNEL(f, family, parameter_count)                                                \
    IF_BUILT(family)(KERNEL(f, parameter_count, false, 0))
#include "activations.def"
