/* `record` and `record_at`. */
#include "writer.h"

#include <string.h>

/* An event with more values takes the slow path. So does one that fills a quarter of the ring. */
#define MAX_FAST_VALUES 64

/* A call's arguments. All are borrowed, and those not given are None. */
typedef struct {
    int64_t mono_ns;
    /* The time as it was given to `record_at`, or NULL for `record`. */
    PyObject *time;
    PyObject *event;
    PyObject *step;
    PyObject *on_thread;
    /* A tuple of names, or NULL, and their values. */
    PyObject *keywords;
    PyObject *const *values;
    Py_ssize_t keyword_count;
    /* Which of the keywords is `on_thread`, or -1. */
    Py_ssize_t on_thread_index;
} Call;

/* A call that the fast path can write. */
typedef struct {
    /* The event, without its thread. */
    Record event;
    size_t value_count;
    struct {
        int64_t tag;
        PyObject *name;
        PyObject *value;
    } values[MAX_FAST_VALUES];
} Plan;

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

/* Says whether the fast path can write the call. It changes nothing, and runs no Python code. */
static bool make_plan(Target *target, const Call *call, const FastEvent *event, Plan *plan)
{
    PyObject *step = call->step;
    bool needs_name = event->name_numbers != Py_None;
    plan->event.tag = event->code;
    plan->value_count = 0;
    for (Py_ssize_t index = 0; index < call->keyword_count; index++) {
        PyObject *keyword = PyTuple_GetItem(call->keywords, index);
        PyObject *value = call->values[index];
        if (index == call->on_thread_index) {
            continue;
        }
        if (call->step == Py_None && is_text(keyword, "step")) {
            step = value;
        } else if (event->name_numbers != Py_None) {
            int64_t name = is_text(keyword, "name") ? find_name(event->name_numbers, value) : 0;
            if (!name) {
                return false;
            }
            plan->event.tag |= name;
            needs_name = false;
        } else {
            int64_t name = find_name(target->value_numbers, keyword);
            size_t count = plan->value_count++;
            if (!name || count == MAX_FAST_VALUES || count == target->cursor->slot_count / 4) {
                return false;
            }
            plan->values[count].tag = VALUE_CODE | name;
            plan->values[count].name = keyword;
            plan->values[count].value = value;
        }
    }
    return !needs_name && read_step(step, &plan->event.argument);
}

/* Converts a value that is neither a float nor an int, such as a tensor, in Python. Returns 1 with
 * the number, 0 if it is to be read later or was dropped, and -1 on an exception. */
static int convert_in_python(PyObject **state, Target *target, int64_t mono_ns, int64_t thread,
                             int64_t step, PyObject *name, PyObject *value, double *number)
{
    PyObject *event = Py_BuildValue("LLL", (long long)mono_ns, (long long)thread, (long long)step);
    if (!event) {
        return -1;
    }
    PyObject *result = PyObject_CallMethodObjArgs(target->writer, state[STR_NUMBER_OR_DEFER], event,
                                                  name, value, NULL);
    Py_DECREF(event);
    if (!result) {
        return -1;
    }
    bool is_number = PyFloat_Check(result);
    if (is_number) {
        *number = PyFloat_AsDouble(result);
    }
    Py_DECREF(result);
    return is_number;
}

static int64_t write_plan(PyObject **state, Target *target, const Call *call, const Plan *plan)
{
    int64_t thread = thread_tag(target, call->on_thread);
    if (thread < 0) {
        return -1;
    }
    Record records[MAX_FAST_VALUES + 1];
    size_t count = 0;
    for (size_t index = 0; index < plan->value_count; index++) {
        PyObject *value = plan->values[index].value;
        double number;
        int64_t integer;
        if (PyFloat_CheckExact(value)) {
            number = PyFloat_AsDouble(value);
        } else if (read_int(value, &integer)) {
            number = (double)integer;
        } else {
            int status = convert_in_python(state, target, call->mono_ns, thread,
                                           plan->event.argument, plan->values[index].name, value,
                                           &number);
            if (status < 0) {
                return -1;
            }
            if (!status) {
                continue;
            }
        }
        memcpy(&records[count].argument, &number, sizeof number);
        records[count++].tag = plan->values[index].tag | thread;
    }
    records[count++] = (Record){.argument = plan->event.argument, .tag = plan->event.tag | thread};
    return write_records(target->cursor, target->slots, call->mono_ns, records, count);
}

/* Returns a new dict of a call's keyword arguments. */
PyObject *keywords_as_dict(PyObject *keywords, PyObject *const *values)
{
    PyObject *dict = PyDict_New();
    for (Py_ssize_t index = 0; dict && keywords && index < PyTuple_Size(keywords); index++) {
        if (PyDict_SetItem(dict, PyTuple_GetItem(keywords, index), values[index]) < 0) {
            Py_CLEAR(dict);
        }
    }
    return dict;
}

/* Hands the call to `RingWriter.record`. */
static int64_t write_in_python(PyObject **state, Target *target, const Call *call)
{
    PyObject *values = keywords_as_dict(call->keywords, call->values);
    if (values && call->on_thread_index >= 0 && PyDict_DelItemString(values, "on_thread") < 0) {
        Py_CLEAR(values);
    }
    if (!values) {
        return -1;
    }
    PyObject *time = call->time ? Py_NewRef(call->time) : PyLong_FromLongLong(call->mono_ns);
    PyObject *is_observed = call->time ? Py_False : Py_True;
    PyObject *result = NULL;
    if (time) {
        result = PyObject_CallMethodObjArgs(target->writer, state[STR_RECORD], time, call->event,
                                            call->step, values, call->on_thread, is_observed, NULL);
    }
    int64_t status = result ? 0 : -1;
    Py_XDECREF(result);
    Py_XDECREF(time);
    Py_DECREF(values);
    return status;
}

/* Says whether `record_at` has a plain time and thread, and moves the time out of the future. */
static bool read_time_and_thread(Call *call)
{
    int64_t given_ns, ident;
    if (!read_int(call->time, &given_ns) || given_ns < 0) {
        return false;
    }
    if (given_ns < call->mono_ns) {
        call->mono_ns = given_ns;
    }
    return call->on_thread == Py_None || read_int(call->on_thread, &ident);
}

static int64_t write_call(PyObject **state, Target *target, Call *call)
{
    FastEvent event;
    bool is_fast = find_event(target, call->event, &event);
    if (is_fast && call->time) {
        is_fast = read_time_and_thread(call);
    } else if (is_fast && event.is_observed) {
        PyObject *observer = PyObject_GetAttr(target->writer, state[STR_OBSERVER]);
        if (!observer) {
            return -1;
        }
        is_fast = observer == Py_None;
        Py_DECREF(observer);
    }
    Plan plan;
    if (is_fast && make_plan(target, call, &event, &plan)) {
        return write_plan(state, target, call, &plan);
    }
    return write_in_python(state, target, call);
}

/* Does the work of both functions. `record_at` has the time as one more argument, at the front. */
static inline PyObject *record_call(PyObject *module, PyObject *const *args, Py_ssize_t count,
                                    PyObject *keywords, bool has_time)
{
    if (count > 2 + has_time) {
        return PyErr_Format(PyExc_TypeError,
                            "%s() takes from 0 to %d positional arguments but %zd were given",
                            has_time ? "record_at" : "record", 2 + has_time, count);
    }
    PyObject **state = PyModule_GetState(module);
    PyObject *capsule;
    Target *target = acquire_target(state, &capsule);
    if (!target) {
        return Py_NewRef(Py_None);
    }
    Call call = {
        .mono_ns = monotonic_ns(),
        .event = count > has_time ? args[has_time] : Py_None,
        .step = count > has_time + 1 ? args[has_time + 1] : Py_None,
        .on_thread = Py_None,
        .keywords = keywords,
        .values = keywords ? args + count : NULL,
        .keyword_count = keywords ? PyTuple_Size(keywords) : 0,
        .on_thread_index = -1,
    };
    if (has_time) {
        call.time = count ? args[0] : Py_None;
        for (Py_ssize_t index = 0; index < call.keyword_count; index++) {
            if (is_text(PyTuple_GetItem(keywords, index), "on_thread")) {
                call.on_thread = call.values[index];
                call.on_thread_index = index;
            }
        }
    }
    int64_t status = write_call(state, target, &call);
    Py_DECREF(capsule);
    return none_unless_failed(status);
}

PyObject *record(PyObject *module, PyObject *const *args, Py_ssize_t count, PyObject *keywords)
{
    return record_call(module, args, count, keywords, false);
}

PyObject *record_at(PyObject *module, PyObject *const *args, Py_ssize_t count, PyObject *keywords)
{
    return record_call(module, args, count, keywords, true);
}
