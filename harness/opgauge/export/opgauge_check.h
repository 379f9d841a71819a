/* Runs the cases that `opgauge export` wrote. This needs no operating system, no C library and no heap. */
#ifndef OPGAUGE_CHECK_H
#define OPGAUGE_CHECK_H

#include "opgauge_call.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Your way to show text, such as a serial port. It gets pieces of lines. */
typedef void opgauge_print(const char *text);

/* Runs every case, and gives the number that did not pass. `print` may be null. With `with_outputs`, it also
   prints every output, which is what `opgauge judge` needs. */
size_t opgauge_check_all(opgauge_print *print, bool with_outputs);

/* Runs one case, as you might to go on after a crash. Gives whether it passed. */
bool opgauge_check_case(size_t index, opgauge_print *print, bool with_outputs);

extern const size_t opgauge_case_count;

/* The rest is shared with opgauge_cases.c. */

enum { OPGAUGE_GUARD = 64 }; /* bytes on each side of a buffer */

struct opgauge_buffer {
    const char *name;
    size_t offset, size;    /* in `opgauge_memory` */
    const uint8_t *content; /* of an input */
    bool is_written;
};

/* Each element must lie from its `low` to its `high`, or in one of the other intervals that name its position. */
struct opgauge_output {
    const char *name;
    size_t offset, count, width;
    uint64_t sign, infinity; /* their bits in an element, or 0 if its type has none */
    const uint8_t *low, *high; /* null if only `opgauge judge` can tell */
    size_t other_count;
    const uint8_t *other_at, *other_low, *other_high;
};

struct opgauge_case {
    const char *id;
    size_t entry, count;
    const struct opgauge_value *values;
    const struct opgauge_buffer *buffers; /* Both lists end with a null name. */
    const struct opgauge_output *outputs;
};

extern const struct opgauge_case opgauge_cases[];
extern const struct opgauge_case opgauge_inits[]; /* This list ends with a null id. */
extern const char opgauge_export_id[];
extern uint8_t opgauge_memory[];

#ifdef __cplusplus
}
#endif
#endif
