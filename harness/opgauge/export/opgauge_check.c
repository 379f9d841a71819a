/* The checker. It compares bits, and so doesn't rely on the arithmetic of the processor that it is testing. */
#include "opgauge_check.h"

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "the exported cases are little-endian"
#endif

enum { BYTES_IN_A_LINE = 32 };

static opgauge_print *printer;
static uint32_t checksum; /* FNV-1a of what was printed for this case, since a serial line can lose characters */

static void put(const char *text) {
    for (const char *c = text; *c; c++) checksum = (checksum ^ (uint8_t)*c) * 16777619u;
    if (printer) printer(text);
}

static void put_number(size_t number) {
    char digits[21];
    char *first = digits + sizeof digits;
    *--first = 0;
    do *--first = (char)('0' + number % 10);
    while (number /= 10);
    put(first);
}

static void put_hex(const uint8_t *bytes, size_t count) {
    char text[2 * BYTES_IN_A_LINE + 1];
    for (size_t i = 0; i < count; i++) {
        text[2 * i] = "0123456789abcdef"[bytes[i] >> 4];
        text[2 * i + 1] = "0123456789abcdef"[bytes[i] & 15];
    }
    text[2 * count] = 0;
    put(text);
}

static bool fault(const char *what, const char *name) {
    put("opgauge: fault ");
    put(what);
    put(name);
    put("\n");
    return false;
}

static uint64_t load(const uint8_t *elements, size_t index, size_t width) {
    uint64_t bits = 0;
    for (size_t i = width; i--;) bits = bits << 8 | elements[index * width + i];
    return bits;
}

/* A number that grows with the element's value. Every NaN gets the highest. */
static uint64_t rank(const struct opgauge_output *output, const uint8_t *elements, size_t index) {
    uint64_t bits = load(elements, index, output->width), magnitude = bits & (output->sign - 1);
    if (!output->infinity) return bits ^ output->sign;
    if (magnitude > output->infinity) return UINT64_MAX;
    return bits & output->sign ? output->sign - 1 - magnitude : output->sign + magnitude;
}

static bool is_within_intervals(const struct opgauge_output *output) {
    size_t other = 0;
    for (size_t i = 0; output->low && i < output->count; i++) {
        uint64_t got = rank(output, opgauge_memory + output->offset, i);
        bool is_within = rank(output, output->low, i) <= got && got <= rank(output, output->high, i);
        for (; other < output->other_count && load(output->other_at, other, 4) == i; other++)
            if (rank(output, output->other_low, other) <= got && got <= rank(output, output->other_high, other))
                is_within = true;
        if (!is_within) {
            put("opgauge: outside its interval: element ");
            put_number(i);
            put(" of ");
            put(output->name);
            put("\n");
            return false;
        }
    }
    return true;
}

static void lay_out(const struct opgauge_buffer *buffer, uint8_t poison) {
    uint8_t *start = opgauge_memory + buffer->offset;
    for (uint8_t *byte = start - OPGAUGE_GUARD; byte < start + buffer->size + OPGAUGE_GUARD; byte++) *byte = poison;
    for (size_t i = 0; buffer->content && i < buffer->size; i++) start[i] = buffer->content[i];
}

static bool is_intact(const struct opgauge_buffer *buffer, uint8_t poison) {
    const uint8_t *start = opgauge_memory + buffer->offset;
    for (size_t i = 0; i < OPGAUGE_GUARD; i++) {
        if (start[buffer->size + i] != poison) return fault("overrun: wrote past the end of ", buffer->name);
        if (*(start - 1 - i) != poison) return fault("overrun: wrote before the start of ", buffer->name);
    }
    for (size_t i = 0; buffer->content && !buffer->is_written && i < buffer->size; i++)
        if (start[i] != buffer->content[i]) return fault("mutation: changed its input ", buffer->name);
    return true;
}

/* Gives whether every function reported success. */
static bool call(const struct opgauge_case *test) {
    const struct opgauge_entry *entry = &opgauge_entries[test->entry];
    static struct opgauge_call state; /* To clear one on the stack, a compiler would want `memset`. */
    state.values = test->values;
    state.count = test->count;
    state.handle = NULL;
    state.failed = 0;
    entry->create(&state);
    entry->run(&state);
    entry->destroy(&state);
    if (state.failed) {
        put("opgauge: fault error: a function returned ");
        if (state.status < 0) put("-");
        put_number(state.status < 0 ? 0u - (uint32_t)state.status : (uint32_t)state.status);
        put("\n");
    }
    return !state.failed;
}

static bool initialize(void) {
    static const struct opgauge_case *next = opgauge_inits;
    for (; next->id; next++)
        if (!call(next)) return false;
    return true;
}

static bool passes_with(const struct opgauge_case *test, uint8_t poison) {
    for (const struct opgauge_buffer *buffer = test->buffers; buffer->name; buffer++) lay_out(buffer, poison);
    bool passes = initialize() && call(test);
    for (const struct opgauge_buffer *buffer = test->buffers; buffer->name; buffer++)
        passes &= is_intact(buffer, poison);
    for (const struct opgauge_output *output = test->outputs; output->name; output++)
        passes &= is_within_intervals(output);
    return passes;
}

static void put_output(const struct opgauge_output *output) {
    size_t size = output->count * output->width, done = 0;
    do {
        size_t count = size - done < BYTES_IN_A_LINE ? size - done : (size_t)BYTES_IN_A_LINE;
        put("opgauge: output ");
        put(output->name);
        put(" ");
        put_hex(opgauge_memory + output->offset + done, count);
        put("\n");
        done += count;
    } while (done < size);
}

bool opgauge_check_case(size_t index, opgauge_print *print, bool with_outputs) {
    if (index >= opgauge_case_count) return false;
    const struct opgauge_case *test = &opgauge_cases[index];
    printer = print;
    checksum = 2166136261u;
    put("opgauge: case ");
    put_number(index);
    put(" of ");
    put(opgauge_export_id);
    put(" ");
    put(test->id);
    put("\n");
    /* As floats these are huge and NaN. An element that is never written can't be right under both. */
    bool passes = passes_with(test, 0x7b) && passes_with(test, 0xff);
    bool is_checked = true;
    for (const struct opgauge_output *output = test->outputs; output->name; output++) {
        if (with_outputs) put_output(output);
        if (!output->low) is_checked = false;
    }
    uint32_t sum = checksum;
    put(!passes ? "opgauge: FAIL " : is_checked ? "opgauge: pass " : "opgauge: unchecked ");
    put_number(sum);
    put("\n");
    return passes && is_checked;
}

size_t opgauge_check_all(opgauge_print *print, bool with_outputs) {
    size_t failures = 0;
    for (size_t index = 0; index < opgauge_case_count; index++)
        failures += !opgauge_check_case(index, print, with_outputs);
    return failures;
}
