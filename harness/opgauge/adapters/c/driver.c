/* The driver: a program that makes calls for opgauge where the kernels run. driver.py is the other side.

   Requests come on standard input, and replies go to standard output. Every number in them is a 64-bit word. The driver
   judges nothing: it lays out memory as it is told, calls, and sends all that memory back.

   It is two processes. The child makes the calls. The parent reports how a child ended and starts the next, so a crash
   costs no new connection. It also kills the child when opgauge goes away, so a hung kernel doesn't outlive its run. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <errno.h>
#include <fcntl.h>
#include <fenv.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "opgauge_call.h"

enum { DONE, ENDED, NO_MEMORY, REPORT }; /* the kinds of reply */
enum { CLOSED, READ_ONLY, OPEN };  /* how the pages beside an arena are protected */
enum { FENCE = 1 << 16 };          /* the bytes of those pages, on each side */
enum { MOST_OPERANDS = 256 };
enum { RESTART = -1 };             /* in the place of an entry */
static const char MARK[] = "\0opgauge"; /* around every reply */

struct request {
    int64_t entry, count, runs, is_init, buffers, values;
};

/* An array lies in an arena. The part of the arena that holds the array and its guards is its window. */
struct buffer {
    int64_t arena_size, protection, window_start, window_size, array_start, array_size;
};

struct arena {
    char *start;
    size_t size;
    int protection;
};

static int requests, replies;
static struct buffer buffers[MOST_OPERANDS];
static struct arena arenas[MOST_OPERANDS];
static volatile int *is_between_messages; /* Shared with the parent, which replaces a child only if this is set. */

static void fail(const char *why) {
    fprintf(stderr, "opgauge's driver: %s\n", why);
    _exit(2);
}

static void receive(void *data, size_t size) {
    for (size_t done = 0; done < size;) {
        ssize_t count = read(requests, (char *)data + done, size - done);
        if (count > 0) done += count;
        else if (count == 0 || errno != EINTR) _exit(0);
    }
}

static void send_bytes(const void *data, size_t size) {
    for (size_t done = 0; done < size;) {
        ssize_t count = write(replies, (const char *)data + done, size - done);
        if (count > 0) done += count;
        else if (errno != EINTR) _exit(0);
    }
}

static void send_word(int64_t word) { send_bytes(&word, 8); }

static void send_text(const char *text) {
    send_word(strlen(text));
    send_bytes(text, strlen(text));
}

static void begin_reply(int kind) {
    send_bytes(MARK, 8);
    send_word(kind);
}

static void end_reply(void) { send_bytes(MARK, 8); }

static void protect(struct arena *arena, int protection) {
    static const int access[] = {PROT_NONE, PROT_READ, PROT_READ | PROT_WRITE};
    if (protection == arena->protection) return;
    char *fences[] = {arena->start - FENCE, arena->start + arena->size};
    for (int side = 0; side < 2; side++) {
        if (protection != CLOSED) { /* What is read there must spoil a result, and as a float this is NaN. */
            mprotect(fences[side], FENCE, access[OPEN]);
            memset(fences[side], 0xff, FENCE);
        }
        if (mprotect(fences[side], FENCE, access[protection])) fail("can't protect the pages beside an array");
    }
    arena->protection = protection;
}

/* An arena keeps its address from call to call, so that whatever a kernel wrongly remembers shows. */
static bool resize(struct arena *arena, int64_t size) {
    if (arena->start && (int64_t)arena->size == size) return true;
    if (arena->start) munmap(arena->start - FENCE, arena->size + 2 * FENCE);
    arena->start = NULL;
    if (size > PTRDIFF_MAX - 2 * FENCE) return false;
    void *pages = mmap(NULL, size + 2 * FENCE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) return false;
    arena->start = (char *)pages + FENCE;
    arena->size = size;
    arena->protection = -1;
    return true;
}

static void discard(int64_t size) {
    char unused[4096];
    for (; size > 0; size -= sizeof unused) receive(unused, size < (int64_t)sizeof unused ? size : sizeof unused);
}

/* Whether there was memory for them all. */
static bool receive_buffers(int count) {
    bool has_memory = true;
    for (int i = 0; i < count; i++) {
        receive(&buffers[i], sizeof buffers[i]);
        has_memory = has_memory && resize(&arenas[i], buffers[i].arena_size);
        if (has_memory) {
            protect(&arenas[i], buffers[i].protection);
            receive(arenas[i].start + buffers[i].window_start, buffers[i].window_size);
        } else {
            discard(buffers[i].window_size);
        }
    }
    return has_memory;
}

static void receive_values(struct opgauge_value *values, int count) {
    static struct { int64_t buffer, integer; double real; } given[MOST_OPERANDS];
    receive(given, count * sizeof *given);
    for (int i = 0; i < count; i++) {
        int64_t buffer = given[i].buffer;
        values[i].pointer = buffer < 0 ? NULL : arenas[buffer].start + buffers[buffer].array_start;
        values[i].integer = given[i].integer;
        values[i].real = given[i].real;
    }
}

/* The mode, found by trying some arithmetic: a bit for each of the FLOATING_POINT_MODES in faults.py. */
static int floating_point_mode(void) {
    volatile float one = 1, smallest_normal = 0x1p-126f, subnormal = 0x1p-140f;
    int traps = 0;
#ifdef __GLIBC__
    traps = fegetexcept() > 0;
#endif
    if (traps) return 8; /* The probes could set one off. */
    volatile union { float value; uint32_t bits; } halved = {smallest_normal / 2};
    volatile float scaled = subnormal * 0x1p100f, up = one + 0x1.8p-24f, down = one + 0x1p-30f;
    return (halved.bits == 0) | (scaled == 0) << 1 | (up == one || down != one) << 2;
}

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

#ifdef OPGAUGE_SANITIZE
#include <sanitizer/asan_interface.h>

static int watched; /* how many buffers the sanitizer is guarding */

/* sanitizer.py knows this exit status, and this format of a stack frame. */
const char *__asan_default_options(void) {
    return "detect_leaks=0:exitcode=86:halt_on_error=0:suppress_equal_pcs=0:stack_trace_format='    #%n %f at %L'";
}

/* To the sanitizer, an arena is all one good block. Tell it that only the array is. */
static void watch(int count) {
    for (int i = 0; i < count; i++) {
        ASAN_POISON_MEMORY_REGION(arenas[i].start - FENCE, arenas[i].size + 2 * FENCE);
        ASAN_UNPOISON_MEMORY_REGION(arenas[i].start + buffers[i].array_start, buffers[i].array_size);
    }
    watched = count;
}

static void stop_watching(void) {
    for (int i = 0; i < watched; i++) ASAN_UNPOISON_MEMORY_REGION(arenas[i].start - FENCE, arenas[i].size + 2 * FENCE);
    watched = 0;
}

/* After a bad read beside an array, the kernel goes on unwatched, or a loop would make a million reports. After
   anything else, this process can't be trusted. */
static void on_sanitizer_report(const char *text) {
    char *address = (char *)__asan_get_report_address();
    int count = watched, at = -1, is_write = __asan_get_report_access_type();
    for (int i = 0; i < count; i++)
        if (address >= arenas[i].start - FENCE && address < arenas[i].start + arenas[i].size + FENCE) at = i;
    int64_t access[] = {at, at >= 0 && address < arenas[at].start + buffers[at].array_start,
                        (int64_t)__asan_get_report_access_size(), is_write};
    begin_reply(REPORT);
    send_bytes(access, sizeof access);
    send_text(text);
    end_reply();
    if (at < 0 || is_write) _exit(86);
    stop_watching();
    for (int i = 0; i < count; i++) protect(&arenas[i], READ_ONLY);
}

/* Reports go to opgauge as messages, unless a person is watching. */
static void start_sanitizer(bool is_quiet) {
    __asan_set_error_report_callback(on_sanitizer_report);
    if (is_quiet) __sanitizer_set_report_fd((void *)(intptr_t)open("/dev/null", O_WRONLY));
}
#else
static void watch(int count) {}
static void stop_watching(void) {}
static void start_sanitizer(bool is_quiet) {}
#endif

static void perform(const struct request *request, const struct opgauge_value *values) {
    const struct opgauge_entry *entry = &opgauge_entries[request->entry];
    struct opgauge_call call = {values, (size_t)request->count, NULL, 0, 0, 0};
    fenv_t environment;
    fegetenv(&environment);
    int mode_before = floating_point_mode();

    watch(request->buffers);
    *is_between_messages = 1;
    entry->create(&call);
    int64_t started = nanoseconds();
    for (int run = 0; run < request->runs; run++) entry->run(&call);
    int64_t elapsed = nanoseconds() - started;
    entry->destroy(&call);
    fflush(stdout);
    *is_between_messages = 0;
    stop_watching();

    int mode_after = floating_point_mode();
    if (!request->is_init) fesetenv(&environment); /* A library may choose its mode once, but a kernel may not. */
    int64_t outcome[] = {call.failed, call.status, elapsed, mode_before, mode_after};
    begin_reply(DONE);
    send_bytes(outcome, sizeof outcome);
    for (int i = 0; i < request->buffers; i++)
        send_bytes(arenas[i].start + buffers[i].window_start, buffers[i].window_size);
    end_reply();
}

static void serve(bool is_debugged) {
    static struct opgauge_value values[MOST_OPERANDS];
    start_sanitizer(!is_debugged);
    for (;;) {
        struct request request;
        receive(&request, sizeof request);
        if (request.entry == RESTART) {
            *is_between_messages = 1;
            _exit(0);
        }
        if (request.buffers > MOST_OPERANDS || request.values > MOST_OPERANDS) fail("the call has too many arguments");
        bool has_memory = receive_buffers(request.buffers);
        receive_values(values, request.values);
        if (has_memory) {
            perform(&request, values);
        } else {
            begin_reply(NO_MEMORY);
            end_reply();
        }
    }
}

/* The numbers of signals differ between processors, so they are named here. */
static void report_ending(int status) {
#define NAMED(signal) {signal, #signal}
    static const struct { int number; const char *name; } signals[] = {
        NAMED(SIGSEGV), NAMED(SIGBUS), NAMED(SIGILL), NAMED(SIGFPE), NAMED(SIGABRT), NAMED(SIGTRAP), NAMED(SIGKILL)};
    char cause[64];
    if (WIFEXITED(status)) snprintf(cause, sizeof cause, "exited with status %d", WEXITSTATUS(status));
    else snprintf(cause, sizeof cause, "killed by signal %d", WTERMSIG(status));
    for (size_t i = 0; i < sizeof signals / sizeof *signals; i++)
        if (WIFSIGNALED(status) && WTERMSIG(status) == signals[i].number)
            snprintf(cause, sizeof cause, "killed by %s", signals[i].name);
    begin_reply(ENDED);
    send_word(*is_between_messages);
    send_text(cause);
    end_reply();
}

static void supervise(void) {
    do {
        int lifeline[2], status; /* The pipe closes when the child ends. */
        *is_between_messages = 0;
        pid_t child = pipe2(lifeline, O_CLOEXEC) ? -1 : fork();
        if (child < 0) fail("can't start a process");
        if (child == 0) serve(false);
        close(lifeline[1]);
        struct pollfd ends[] = {{lifeline[0], POLLIN, 0}, {requests, POLLRDHUP, 0}};
        while (poll(ends, 2, -1) < 0 && errno == EINTR) {}
        if (ends[1].revents) {
            kill(child, SIGKILL);
            _exit(0);
        }
        close(lifeline[0]);
        waitpid(child, &status, 0);
        report_ending(status);
    } while (*is_between_messages);
}

/* Sending every byte value back shows that the runner changes none. */
static void greet(void) {
    char probe[256];
    if (isatty(requests) || isatty(replies)) fail("the runner must not use a terminal, which would change the data");
    send_bytes(MARK, 8);
    receive(probe, sizeof probe);
    send_bytes(probe, sizeof probe);
    send_word(8 * sizeof(void *));
}

/* A debugger starts it with a file of requests. Then it stays one process, and nobody reads its replies. */
int main(int argc, char **argv) {
    struct rlimit no_core_files = {0, 0};
    setrlimit(RLIMIT_CORE, &no_core_files);
    is_between_messages = (int *)mmap(NULL, sizeof(int), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (is_between_messages == MAP_FAILED) fail("there is no memory");
    if (argc > 1) {
        requests = open(argv[1], O_RDONLY);
        replies = open("/dev/null", O_WRONLY);
        serve(true);
    }
    /* What a kernel prints or reads must not get mixed up with the messages. */
    requests = fcntl(0, F_DUPFD_CLOEXEC, 3);
    replies = fcntl(1, F_DUPFD_CLOEXEC, 3);
    dup2(open("/dev/null", O_RDONLY), 0);
    dup2(2, 1);
    greet();
    supervise();
    _exit(0);
}
