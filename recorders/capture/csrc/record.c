/* `record` and `record_at`. */
#include "writer.h"

#include <string.h>

/* An event with more values goes to Python. So does one that fills a quarter of the ring. */
#define MAX_FAST_VALUES 64

/* A call's arguments, as C can write them. The objects are borrowed. */
typedef struct {
    int64_t mono_ns;
    /* The event, without its thread. */
    Record event;
    /* A thread's ident, or None for this thread. */
    PyObject *on_thread;
    size_t value_count;
    struct {
        int64_t tag;
        PyObject *name;
        PyObject *value;
    } values[MAX_FAST_VALUES];
} Call;

static bool is_text(PyObject *keyword, const char *text)
{
    return PyUnicode_CompareWithASCIIString(keyword, text) == 0;
}

/* Says whether the object is a plain int of 64 bits. */
static bool read_int(PyObject *object, int64_t *number)
{
    int overflow = 1;
    if (PyLong_CheckExact(object)) {
        *number = PyLong_AsLongLongAndOverflow(object, &overflow);
    }
    return !overflow;
}

static bool read_step(PyObject *step, int64_t *number)
{
    *number = NO_STEP;
    return step == Py_None || (read_int(step, number) && NO_STEP < *number && *number < -NO_STEP);
}

/* Reads the time of `record_at`, and moves `mono_ns` back to it. */
static bool read_time(PyObject *time, int64_t *mono_ns)
{
    int64_t given_ns = -1;
    if (!read_int(time, &given_ns) || given_ns < 0) {
        return false;
    }
    if (given_ns < *mono_ns) {
        *mono_ns = given_ns;
    }
    return true;
}

static bool add_value(Target *target, Call *call, PyObject *name, PyObject *value)
{
    int64_t name_tag = find_name(target->value_numbers, name);
    size_t index = call->value_count++;
    if (!name_tag || index == MAX_FAST_VALUES || index == target->cursor->slot_count / 4) {
        return false;
    }
    call->values[index].tag = VALUE_CODE | name_tag;
    call->values[index].name = name;
    call->values[index].value = value;
    return true;
}

/* Reads the step and the keywords, and says whether C can write them. It runs no Python code. */
static ALWAYS_INLINE bool read_arguments(Target *target, const FastEvent *event, PyObject *step,
                                         PyObject *keywords, PyObject *const *values,
                                         bool takes_thread, Call *call)
{
    bool takes_step = step == Py_None;
    int64_t name_tag = 0;
    call->on_thread = Py_None;
    call->value_count = 0;
    for (Py_ssize_t index = 0; keywords && index < Py_SIZE(keywords); index++) {
        PyObject *keyword = PyTuple_GetItem(keywords, index);
        PyObject *value = values[index];
        int64_t ident;
        if (takes_thread && is_text(keyword, "on_thread")) {
            if (value != Py_None && !read_int(value, &ident)) {
                return false;
            }
            call->on_thread = value;
        } else if (takes_step && is_text(keyword, "step")) {
            step = value;
        } else if (event->name_numbers) {
            if (!is_text(keyword, "name")) {
                return false;
            }
            name_tag = find_name(event->name_numbers, value);
        } else if (!add_value(target, call, keyword, value)) {
            return false;
        }
    }
    call->event.tag = event->code | name_tag;
    return (name_tag || !event->name_numbers) && read_step(step, &call->event.argument);
}

/* Returns a negative number on an exception. */
static ALWAYS_INLINE int64_t write_call(State *state, Target *target, const Call *call)
{
    int64_t thread = thread_tag(target, call->on_thread);
    if (thread < 0) {
        return -1;
    }
    Record records[MAX_FAST_VALUES + 1];
    size_t count = 0;
    for (size_t index = 0; index < call->value_count; index++) {
        PyObject *value = call->values[index].value;
        double number;
        int64_t integer;
        if (PyFloat_CheckExact(value)) {
            number = PyFloat_AsDouble(value);
        } else if (read_int(value, &integer)) {
            number = (double)integer;
        } else {
            ValueKey key = {
                .mono_ns = call->mono_ns,
                .thread = thread >> THREAD_SHIFT,
                .step = call->event.argument,
                .name = call->values[index].name,
            };
            int status = convert_value(state, target, &key, value, &number);
            if (status < 0) {
                return -1;
            }
            if (status == 0) {
                continue;
            }
        }
        memcpy(&records[count].argument, &number, sizeof number);
        records[count++].tag = call->values[index].tag | thread;
    }
    records[count++] = (Record){.argument = call->event.argument, .tag = call->event.tag | thread};
    return write_records(target->cursor, target->slots, call->mono_ns, records, count);
}

static bool has_observer(State *state, Target *target)
{
    if (!target->may_have_observer) {
        return false;
    }
    PyObject *observer = PyObject_GetAttr(target->writer, state->objects[STR_OBSERVER]);
    bool is_none = observer == Py_None;
    if (!observer) {
        PyErr_Clear();
    }
    Py_XDECREF(observer);
    return !is_none;
}

/* Does the work of both functions. `record_at` has the time as one more argument, at the front. */
static ALWAYS_INLINE PyObject *record_call(Function *function, PyObject *const *args, size_t count,
                                           PyObject *keywords, bool has_time)
{
    size_t event_index = has_time;
    if (count <= event_index || count > event_index + 2) {
        return call_original(function, args, count, keywords);
    }
    Target *target = acquire_target(function->state);
    if (!target) {
        return Py_NewRef(Py_None);
    }
    const FastEvent *event = find_event(target, args[event_index]);
    PyObject *step = count > event_index + 1 ? args[event_index + 1] : Py_None;
    Call call;
    call.mono_ns = event_time(target);
    if (call.mono_ns == -1 && PyErr_Occurred()) {
        release_target(target);
        return NULL;
    }
    bool is_fast =
        event && read_arguments(target, event, step, keywords, args + count, has_time, &call);
    if (has_time) {
        is_fast = is_fast && read_time(args[0], &call.mono_ns);
    } else {
        is_fast = is_fast && !(event->is_observed && has_observer(function->state, target));
    }
    PyObject *result = is_fast ? none_unless_failed(write_call(function->state, target, &call))
                               : call_original(function, args, count, keywords);
    release_target(target);
    return result;
}

PyObject *record(Function *function, PyObject *const *args, size_t count, PyObject *keywords)
{
    return record_call(function, args, positional_count(count), keywords, false);
}

PyObject *record_at(Function *function, PyObject *const *args, size_t count, PyObject *keywords)
{
    return record_call(function, args, positional_count(count), keywords, true);
}
