/* Scalar float16 and bfloat16 conversions, for targets and tails that have no conversion
 * instruction. */
#pragma once

#include <stdint.h>
#include <string.h>

typedef union {
    uint32_t raw;
    float value;
} fa_f32_bitcast;

static inline uint16_t fa_load_u16(const void *src) {
    uint16_t half;
    memcpy(&half, src, sizeof half);
    return half;
}

static inline void fa_store_u16(void *dst, uint16_t half) { memcpy(dst, &half, sizeof half); }

static inline float fa_bf16_to_f32(uint16_t half) {
    return (fa_f32_bitcast){(uint32_t)half << 16}.value;
}

/* The multiplication rebiases the exponent and normalizes a subnormal. */
static inline float fa_f16_to_f32(uint16_t half) {
    fa_f32_bitcast f32 = {(uint32_t)(half & 0x7fff) << 13};
    f32.value *= 0x1p112f;
    if ((half & 0x7c00) == 0x7c00) f32.raw |= 0x7f800000;
    f32.raw |= (uint32_t)(half & 0x8000) << 16;
    return f32.value;
}

static inline uint16_t fa_f32_to_f16(float value) {
    fa_f32_bitcast f32 = {.value = value};
    uint32_t sign = f32.raw >> 16 & 0x8000;
    f32.raw &= 0x7fffffff;
    if (!(f32.value < 65520)) return (uint16_t)(sign | (value == value ? 0x7c00 : 0x7e00));
    if (f32.value < 0x1p-14f) {
        f32.value += 0.5f; /* rounds to a multiple of 2^-24, the subnormal spacing of float16 */
        return (uint16_t)(sign | (f32.raw & 0x7ff));
    }
    f32.raw += 0xfff + (f32.raw >> 13 & 1);
    return (uint16_t)(sign | ((f32.raw >> 13) - (112 << 10)));
}
