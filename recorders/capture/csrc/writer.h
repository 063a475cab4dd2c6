/* The C writer. It does what ../python_writer.py does, and writes the same bytes.
 *
 * It encodes the common calls itself, and hands every other to the Python writer. No Python code
 * runs between the claim of a slot and its last store, so neither a signal handler nor an exception
 * can leave a slot unwritten.
 */
#ifndef RECORDERS_WRITER_H
#define RECORDERS_WRITER_H

#include <pyconfig.h>
#ifndef Py_GIL_DISABLED
#define Py_LIMITED_API 0x030A0000
#endif
#include <Python.h>

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <time.h>

/* The stored format, as in recorders/_encoding.py. */
#define NO_STEP (-(INT64_C(1) << 62))
#define VALUE_CODE 64
#define NAME_SHIFT 8
#define THREAD_SHIFT 20

#define ALWAYS_INLINE inline __attribute__((always_inline))
#define EVENT_TABLE_BITS 7
#define EVENT_TABLE_SIZE (1 << EVENT_TABLE_BITS)

/* A slot, as in recorders/journal/ring.py. */
typedef struct {
    _Atomic int64_t mono_ns;
    _Atomic int64_t argument;
    _Atomic int64_t tag;
    _Atomic int64_t position;
} Slot;

/* A record, less its time. */
typedef struct {
    int64_t argument;
    int64_t tag;
} Record;

/* The place at which a ring is written next. */
typedef struct {
    PyObject_HEAD
    _Atomic uint64_t claimed_slots;
    uint64_t slot_count;
    /* `fork_count` when it was made. A forked child shares the ring, and must not write to it. */
    unsigned fork_count;
    PyObject *ring;
    PyObject *check_room;
} Cursor;

/* An entry of `RingWriter.fast_events`. */
typedef struct {
    PyObject *event;
    /* The numbers of the names that the event has had, or NULL if it takes no name. */
    PyObject *name_numbers;
    int code;
    bool is_observed;
} FastEvent;

/* What `attach` keeps of a writer. A capsule owns it. Whoever writes holds a reference to that
 * capsule, so the ring stays mapped even if the measurement ends meanwhile. */
typedef struct {
    PyObject *capsule;
    /* Never zero, and never that of an earlier target. */
    uint64_t id;
    Slot *slots;
    Cursor *cursor;
    /* The only field that changes. It saves asking the writer for its observer each time. */
    _Atomic bool may_have_observer;
    /* A function to call in place of the system's clock, or NULL. */
    PyObject *clock;
    PyObject *value_numbers;
    PyObject *writer;
    PyObject *view;
    /* The `TensorReader`, and parts of it. */
    PyObject *tensors;
    PyObject *value_kinds;
    PyObject *waiting_values;
    int64_t max_waiting_values;
    FastEvent events[EVENT_TABLE_SIZE];
} Target;

/* The objects that the module keeps. */
enum {
    /* Without the GIL: a list of one item, the target's capsule or None. A list's item can be read
     * safely while another thread replaces it. */
    CURRENT,
    CURSOR_TYPE,
    FUNCTION_TYPE,
    /* The names of attributes. */
    STR_APPEND,
    STR_BUFFER,
    STR_DETACH,
    STR_NDIM,
    STR_NUMBER_OR_DEFER,
    STR_OBSERVER,
    STR_REQUIRES_GRAD,
    STR_SPAN_EVENT,
    STR_VERSION,
    OBJECT_COUNT,
};

typedef struct {
    /* With the GIL: the target, or NULL. */
    Target *target;
    PyObject *objects[OBJECT_COUNT];
} State;

typedef struct Function Function;
typedef PyObject *(*Vectorcall)(Function *, PyObject *const *, size_t, PyObject *);

/* See function.c. */
struct Function {
    PyObject_HEAD
    Vectorcall call;
    /* It belongs to `module`. */
    State *state;
    PyObject *cache;
    PyObject *original;
    PyObject *module;
    PyObject *dict;
    PyObject *weak_references;
};

/* What a value that is read later belongs to. */
typedef struct {
    int64_t mono_ns;
    int64_t thread;
    int64_t step;
    PyObject *name;
} ValueKey;

/* blocks.c */
extern PyType_Spec marker_spec;
PyObject *find_block(Function *function, PyObject *const *args, size_t count, PyObject *keywords);

/* cursor.c */
extern PyType_Spec cursor_spec;
extern unsigned fork_count;
PyObject *pin_slots(State *state, Cursor *cursor, Slot **slots);
int64_t write_records(Cursor *cursor, Slot *slots, int64_t mono_ns, const Record *records,
                      size_t count);

/* function.c */
extern PyType_Spec function_spec;
PyObject *new_function(PyObject *module, Vectorcall call, PyObject *original, PyObject *cache);
PyObject *call_original(Function *function, PyObject *const *args, size_t count,
                        PyObject *keywords);

/* record.c */
PyObject *record(Function *function, PyObject *const *args, size_t count, PyObject *keywords);
PyObject *record_at(Function *function, PyObject *const *args, size_t count, PyObject *keywords);

/* target.c */
PyObject *attach(PyObject *module, PyObject *args);
PyObject *expect_observer(PyObject *module, PyObject *args);
void set_target(State *state, Target *target);
Target *acquire_target(State *state);
void release_target(Target *target);
const FastEvent *find_event(Target *target, PyObject *event);
int64_t find_name(PyObject *numbers, PyObject *name);
int64_t thread_tag(Target *target, PyObject *ident);

/* values.c */
int convert_value(State *state, Target *target, const ValueKey *key, PyObject *value,
                  double *number);

/* Returns a vectorcall's number of positional arguments. The top bit is a flag. */
static inline size_t positional_count(size_t count)
{
    return count & (SIZE_MAX >> 1);
}

/* Reads the clock of `time.monotonic_ns`. */
static inline int64_t monotonic_ns(void)
{
    struct timespec now;
#ifdef __APPLE__
    clock_gettime(CLOCK_UPTIME_RAW, &now);
#else
    clock_gettime(CLOCK_MONOTONIC, &now);
#endif
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

/* Returns a new reference to a dict's item, or NULL. */
static inline PyObject *dict_item(PyObject *dict, PyObject *key)
{
#ifdef Py_GIL_DISABLED
    PyObject *item;
    PyDict_GetItemRef(dict, key, &item);
    return item;
#else
    return Py_XNewRef(PyDict_GetItemWithError(dict, key));
#endif
}

/* Takes the result of a call that returns an int. Returns -1 if it raised. */
static inline int64_t take_int(PyObject *result)
{
    int64_t number = result ? PyLong_AsLongLong(result) : -1;
    Py_XDECREF(result);
    return number;
}

/* Returns the time for an event, or -1 on an exception. */
static inline int64_t event_time(Target *target)
{
    return target->clock ? take_int(PyObject_CallNoArgs(target->clock)) : monotonic_ns();
}

/* Returns None, or NULL for a negative status. Some releases' Py_RETURN_NONE takes no reference,
 * which breaks the stable ABI. */
static inline PyObject *none_unless_failed(int64_t status)
{
    return status < 0 ? NULL : Py_NewRef(Py_None);
}

#endif
