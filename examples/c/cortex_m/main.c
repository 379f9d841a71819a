/* All the firmware that the checker needs, for the Cortex-M7 board that QEMU calls mps2-an500. */
#include "opgauge_check.h"

/* Semihosting asks the debugger, or the emulator, to do something for the program. */
static void semihost(int operation, const void *argument) {
    register int r0 __asm__("r0") = operation;
    register const void *r1 __asm__("r1") = argument;
    __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
}

static void print(const char *text) { semihost(0x04, text); }

static void stop(bool is_success) { semihost(0x18, (void *)(is_success ? 0x20026 : 0x20023)); }

static void on_fault(void) { stop(false); }

/* QEMU loads the whole program into RAM, so there are no variables to copy from flash. */
void on_reset(void) {
    *(volatile uint32_t *)0xe000ed88 |= 0xf << 20; /* turns the floating-point unit on */
    __asm__ volatile("dsb; isb");
    stop(opgauge_check_all(print, true) == 0);
}

/* The processor starts by reading this from address 0: the top of the stack, then its handlers. */
__attribute__((section(".vectors"), used)) static void (*const vectors[])(void) = {
    (void (*)(void))0x20100000, on_reset, on_fault, on_fault};
