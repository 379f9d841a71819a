/* e^x as 2^k · e^r, with the vectors of RISC-V. Their length is known only when the program runs. */
#include <riscv_vector.h>

void exp_rvv(const float *x, float *y, size_t n) {
    /* e^r by its Taylor series, from the highest power down. |r| is at most ln(2) / 2. */
    static const float terms[] = {1 / 5040.f, 1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1, 1};
    for (size_t vl; n > 0; n -= vl, x += vl, y += vl) {
        vl = __riscv_vsetvl_e32m2(n);
        vfloat32m2_t v = __riscv_vle32_v_f32m2(x, vl);
        /* Beyond these limits the result is 0 or infinite anyway. A NaN compares as false, and so stays. */
        v = __riscv_vfmerge(v, 100.f, __riscv_vmfgt(v, 100.f, vl), vl);
        v = __riscv_vfmerge(v, -110.f, __riscv_vmflt(v, -110.f, vl), vl);
        vint32m2_t k = __riscv_vfcvt_x(__riscv_vfmul(v, 1.44269504f, vl), vl);
        vfloat32m2_t whole = __riscv_vfcvt_f(k, vl);
        vfloat32m2_t r = __riscv_vfnmsac(v, 0x1.62e4p-1f, whole, vl); /* ln(2) in two parts */
        r = __riscv_vfnmsac(r, 0x1.7f7d1cp-20f, whole, vl);
        vfloat32m2_t sum = __riscv_vfmv_v_f_f32m2(terms[0], vl);
        for (int i = 1; i < 8; i++) sum = __riscv_vfmadd(sum, r, __riscv_vfmv_v_f_f32m2(terms[i], vl), vl);
        /* 2^k may not be a normal float, but its two halves are. */
        vint32m2_t half = __riscv_vsra(k, 1, vl);
        vint32m2_t first = __riscv_vsll(__riscv_vadd(half, 127, vl), 23, vl);
        vint32m2_t second = __riscv_vsll(__riscv_vadd(__riscv_vsub(k, half, vl), 127, vl), 23, vl);
        sum = __riscv_vfmul(sum, __riscv_vreinterpret_f32m2(first), vl);
        __riscv_vse32(y, __riscv_vfmul(sum, __riscv_vreinterpret_f32m2(second), vl), vl);
    }
}
