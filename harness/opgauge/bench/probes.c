/* Loops that do one thing as fast as an x86-64 core can. probes.py builds this, with a macro for each flag of the CPU.
 *
 * Each probe gives its best rate over many short bursts, so other programs hardly lower it. The loops are in assembly,
 * since a compiler would remove work whose result nobody uses.
 */
#include <string.h>
#include <time.h>

#ifdef avx512bw
#define VECTOR "%%zmm"
#define BYTES 64
#else
#define VECTOR "%%ymm"
#define BYTES 32
#endif

#define CLOBBERED \
    "memory", "cc", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", \
        "xmm11", "xmm12", "xmm13", "xmm14", "xmm15"
#define BURST_STEPS 4096
#define BURST_BYTES (1L << 20)
#define FEWEST_BURSTS 3

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

/* A burst gives the operations or bytes that it did. */
static double best_rate(double burst(char *, long), char *memory, long size, double seconds) {
    double best = 0;
    double deadline = now() + seconds;
    for (int i = 0; i < FEWEST_BURSTS || now() < deadline; i++) {
        double start = now();
        double work = burst(memory, size);
        double rate = work / (now() - start);
        best = rate > best ? rate : best;
    }
    return best;
}

#define EXPORT(name) \
    double name(char *memory, long size, double seconds) { return best_rate(name##_burst, memory, size, seconds); }

/* Fourteen sums that don't wait for each other. A product counts as two operations, as it does in the specs. */
#define ARITHMETIC(name, instruction, operand_bytes) \
    static double name##_burst(char *memory, long size) { \
        long steps = BURST_STEPS; \
        __asm__ volatile("vzeroall; .p2align 6; 1: .irp sum,0,1,2,3,4,5,6,7,8,9,10,11,12,13\n" \
                         instruction " " VECTOR "14, " VECTOR "15, " VECTOR "\\sum\n" \
                         ".endr; dec %0; jnz 1b; vzeroupper" \
                         : "+r"(steps) : : CLOBBERED); \
        return 2.0 * BURST_STEPS * 14 * BYTES / operand_bytes; \
    } \
    EXPORT(name)

ARITHMETIC(float64, "vfmadd231pd", 8)
ARITHMETIC(float32, "vfmadd231ps", 4)
ARITHMETIC(int8_pairs, "vpmaddubsw", 1)
#if defined avx512bw && defined avx512_vnni
ARITHMETIC(int8_dot, "vpdpbusd", 1)
#elif !defined avx512bw && defined avx_vnni
ARITHMETIC(int8_dot, "%{vex%} vpdpbusd", 1)
#endif
#ifdef avx512_bf16
ARITHMETIC(bfloat16_dot, "vdpbf16ps", 2)
#endif
#ifdef avx512_fp16
ARITHMETIC(float16, "vfmadd231ph", 2)
#endif

/* Goes through the memory in `streams` parts at once, with `instruction` on the vector at PLACE. */
#define PLACE "(\\i * %c[bytes])(%[at])"
#define TRAFFIC(name, instruction, streams) \
    static double name##_burst(char *memory, long size) { \
        long part = size / streams; \
        long done = 0; \
        for (; done < BURST_BYTES; done += size) \
            for (long offset = 0; offset < part; offset += 8 * BYTES) \
                for (int stream = 0; stream < streams; stream++) \
                    __asm__ volatile(".irp i,0,1,2,3,4,5,6,7\n" instruction "\n.endr" \
                                     : : [at] "r"(memory + stream * part + offset), [bytes] "i"(BYTES) : CLOBBERED); \
        __asm__ volatile("sfence; vzeroupper" : : : CLOBBERED); \
        return done; \
    } \
    EXPORT(name)

TRAFFIC(load, "vmovaps " PLACE ", " VECTOR "\\i", 1)
TRAFFIC(load_streams, "vmovaps " PLACE ", " VECTOR "\\i", 4)
TRAFFIC(store, "vmovaps " VECTOR "\\i, " PLACE, 1)
TRAFFIC(store_past_caches, "vmovntps " VECTOR "\\i, " PLACE, 1)

/* The C library may know a faster way for this processor, such as a string instruction. */
static double fill_burst(char *memory, long size) {
    long done = 0;
    for (; done < BURST_BYTES; done += size) {
        memset(memory, 1, size);
        __asm__ volatile("" : : "r"(memory) : "memory");
    }
    return done;
}
EXPORT(fill)
