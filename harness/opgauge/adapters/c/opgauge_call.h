/* One call of a kernel as plain data, and the generated functions that make it. This needs no C library. */
#ifndef OPGAUGE_CALL_H
#define OPGAUGE_CALL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* One argument. Beside the pointer to an array, `integer` is the size of an element in bytes. */
struct opgauge_value {
    void *pointer;
    int64_t integer;
    double real;
};

struct opgauge_call {
    const struct opgauge_value *values;
    size_t count; /* the elements that a function in a loop has to go through */
    void *handle;
    int32_t is_created; /* whether there is anything to destroy */
    int32_t failed;     /* the first function that reported a failure, counted from 1; or 0 */
    int32_t status;     /* what that function returned */
};

typedef void opgauge_step(struct opgauge_call *call);

/* One kernel of the mapping. Call all three in turn: each knows what to leave out after a failure. */
struct opgauge_entry {
    opgauge_step *create, *run, *destroy;
};

extern struct opgauge_entry opgauge_entries[];

#ifdef __cplusplus
}
#endif
#endif
