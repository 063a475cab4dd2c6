/* The C writer. It does what ../python_writer.py does, and writes the same bytes.
 *
 * It encodes the common calls itself, and hands every other to `RingWriter` in Python. No Python
 * code runs between the claim of a slot and its last store, so neither a signal handler nor an
 * exception can leave a slot unwritten.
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

/* What `attach` keeps of a writer. It never changes, and a capsule owns it. Whoever writes holds a
 * reference to that capsule, so the ring stays mapped even if the measurement ends meanwhile. */
typedef struct {
    /* Never zero, and never that of an earlier target. */
    uint64_t id;
    Slot *slots;
    Cursor *cursor;
    PyObject *event_type;
    PyObject *fast_events;
    PyObject *value_numbers;
    PyObject *writer;
    PyObject *view;
} Target;

/* The objects that the module keeps. */
enum {
    /* A list of one item, the target's capsule or None. A list can be read without the GIL. */
    CURRENT,
    CURSOR_TYPE,
    /* For each kind of block: a dict by name, and the function that fills it. */
    PHASES,
    MAKE_PHASE,
    SECTIONS,
    MAKE_SECTION,
    /* The names of attributes. */
    STR_BUFFER,
    STR_NUMBER_OR_DEFER,
    STR_OBSERVER,
    STR_RECORD,
    STR_SPAN_EVENT,
    STATE_SIZE,
};

/* An entry of `RingWriter.fast_events`. */
typedef struct {
    int64_t code;
    bool is_observed;
    /* The numbers of the names that the event takes, or None. Borrowed from the target. */
    PyObject *name_numbers;
} FastEvent;

extern unsigned fork_count;
extern PyType_Spec cursor_spec;
extern PyType_Spec marker_spec;

/* cursor.c */
PyObject *pin_slots(PyObject **state, Cursor *cursor, Slot **slots);
int64_t write_records(Cursor *cursor, Slot *slots, int64_t mono_ns, const Record *records,
                      size_t count);

/* record.c */
PyObject *record(PyObject *module, PyObject *const *args, Py_ssize_t count, PyObject *keywords);
PyObject *record_at(PyObject *module, PyObject *const *args, Py_ssize_t count, PyObject *keywords);
PyObject *keywords_as_dict(PyObject *keywords, PyObject *const *values);

/* blocks.c */
PyObject *phase(PyObject *module, PyObject *const *args, Py_ssize_t count, PyObject *keywords);
PyObject *section(PyObject *module, PyObject *const *args, Py_ssize_t count, PyObject *keywords);

/* target.c */
PyObject *attach(PyObject *module, PyObject *writer);
Target *acquire_target(PyObject **state, PyObject **capsule);
bool find_event(Target *target, PyObject *event, FastEvent *found);
int64_t find_name(PyObject *numbers, PyObject *name);
int64_t thread_tag(Target *target, PyObject *ident);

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

/* Returns a new reference to a dict's item, or NULL. Hashing the key must not be able to fail. */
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

/* Takes the result of a call that returns an int that is not negative. Returns -1 if it raised. */
static inline int64_t take_int(PyObject *result)
{
    int64_t number = result ? PyLong_AsLongLong(result) : -1;
    Py_XDECREF(result);
    return number;
}

/* Returns None, or NULL for a negative status. Some releases' Py_RETURN_NONE takes no reference,
 * which breaks the stable ABI. */
static inline PyObject *none_unless_failed(int64_t status)
{
    return status < 0 ? NULL : Py_NewRef(Py_None);
}

#endif
