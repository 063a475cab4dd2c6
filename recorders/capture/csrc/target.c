/* Keeps the running measurement's writer, and looks things up in its tables. */
#include "writer.h"

static _Atomic uint64_t target_count;

/* This thread's tag, and the target that it holds for. */
static _Thread_local struct {
    uint64_t target_id;
    int64_t tag;
} this_thread;

static void free_target(PyObject *capsule)
{
    Target *target = PyCapsule_GetPointer(capsule, NULL);
    for (size_t index = 0; index < EVENT_TABLE_SIZE; index++) {
        Py_XDECREF(target->events[index].event);
        Py_XDECREF(target->events[index].name_numbers);
    }
    Py_XDECREF(target->clock);
    Py_XDECREF(target->view);
    Py_XDECREF((PyObject *)target->cursor);
    Py_XDECREF(target->value_numbers);
    Py_XDECREF(target->writer);
    Py_XDECREF(target->tensors);
    Py_XDECREF(target->value_kinds);
    Py_XDECREF(target->waiting_values);
    PyMem_Free(target);
}

/* Returns an attribute, which must have exactly that type. */
static PyObject *typed_attribute(PyObject *owner, const char *name, PyTypeObject *type)
{
    PyObject *value = PyObject_GetAttrString(owner, name);
    if (value && Py_TYPE(value) != type) {
        Py_DECREF(value);
        return PyErr_Format(PyExc_TypeError, "%s is no %R", name, type);
    }
    return value;
}

/* Returns the event's entry in the hash table, or the empty one where it belongs. */
static FastEvent *event_entry(Target *target, PyObject *event)
{
    size_t index = (uintptr_t)event * UINT64_C(0x9E3779B97F4A7C15) >> (64 - EVENT_TABLE_BITS);
    while (target->events[index].event && target->events[index].event != event) {
        index = (index + 1) % EVENT_TABLE_SIZE;
    }
    return &target->events[index];
}

/* Returns NULL unless the object is an event that C may write. */
const FastEvent *find_event(Target *target, PyObject *event)
{
    FastEvent *entry = event_entry(target, event);
    return entry->event ? entry : NULL;
}

static int copy_events(Target *target, PyObject *events)
{
    if (PyTuple_Size(events) > EVENT_TABLE_SIZE / 2) {
        PyErr_SetString(PyExc_ValueError, "there are too many events for the C writer's table");
        return -1;
    }
    for (Py_ssize_t index = 0; index < PyTuple_Size(events); index++) {
        PyObject *event, *names;
        int code, is_observed;
        if (!PyArg_ParseTuple(PyTuple_GetItem(events, index), "OipO", &event, &code, &is_observed,
                              &names)) {
            return -1;
        }
        *event_entry(target, event) = (FastEvent){
            .event = Py_NewRef(event),
            .code = code,
            .is_observed = is_observed,
            .name_numbers = PyDict_Check(names) ? Py_NewRef(names) : NULL,
        };
    }
    return 0;
}

static int fill_target(State *state, Target *target, PyObject *writer)
{
    target->id = atomic_fetch_add(&target_count, 1) + 1;
    target->writer = Py_NewRef(writer);
    PyTypeObject *cursor_type = (PyTypeObject *)state->objects[CURSOR_TYPE];
    if (!(target->cursor = (Cursor *)typed_attribute(writer, "cursor", cursor_type)) ||
        !(target->view = pin_slots(state, target->cursor, &target->slots)) ||
        !(target->value_numbers = typed_attribute(writer, "value_numbers", &PyDict_Type)) ||
        !(target->tensors = PyObject_GetAttrString(writer, "tensors")) ||
        !(target->value_kinds = typed_attribute(target->tensors, "kinds", &PyDict_Type)) ||
        !(target->waiting_values = PyObject_GetAttrString(target->tensors, "waiting"))) {
        return -1;
    }
    target->max_waiting_values = take_int(PyObject_GetAttrString(target->tensors, "max_waiting"));
    PyObject *events = NULL;
    if (!PyErr_Occurred()) {
        events = typed_attribute(writer, "fast_events", &PyTuple_Type);
    }
    int status = events ? copy_events(target, events) : -1;
    Py_XDECREF(events);
    return status;
}

static Target *new_target(State *state, PyObject *writer)
{
    Target *target = PyMem_Calloc(1, sizeof(Target));
    if (!target) {
        PyErr_NoMemory();
        return NULL;
    }
    if (!(target->capsule = PyCapsule_New(target, NULL, free_target))) {
        PyMem_Free(target);
        return NULL;
    }
    if (fill_target(state, target, writer) < 0) {
        release_target(target);
        return NULL;
    }
    return target;
}

/* Takes over the reference to the target, which may be NULL. */
void set_target(State *state, Target *target)
{
    /* The old target is freed last, since that may run a finalizer that records. */
#ifdef Py_GIL_DISABLED
    Target *old = acquire_target(state);
    if (state->objects[CURRENT] && PyList_GET_SIZE(state->objects[CURRENT])) {
        PyList_SetItem(state->objects[CURRENT], 0, target ? target->capsule : Py_NewRef(Py_None));
    }
#else
    Target *old = state->target;
    state->target = target;
#endif
    if (old) {
        release_target(old);
    }
}

PyObject *attach(PyObject *module, PyObject *args)
{
    PyObject *writer, *clock;
    if (!PyArg_ParseTuple(args, "OO", &writer, &clock)) {
        return NULL;
    }
    State *state = PyModule_GetState(module);
    Target *target = NULL;
    if (writer != Py_None) {
        if (!(target = new_target(state, writer))) {
            return NULL;
        }
        target->clock = clock == Py_None ? NULL : Py_NewRef(clock);
    }
    set_target(state, target);
    return Py_NewRef(Py_None);
}

PyObject *expect_observer(PyObject *module, PyObject *Py_UNUSED(args))
{
    Target *target = acquire_target(PyModule_GetState(module));
    if (target) {
        target->may_have_observer = true;
        release_target(target);
    }
    return Py_NewRef(Py_None);
}

/* Returns the running measurement's target, or NULL. `release_target` must follow. */
Target *acquire_target(State *state)
{
#ifdef Py_GIL_DISABLED
    /* As Python exits, it may empty the state or the list. */
    if (!state->objects[CURRENT] || !PyList_GET_SIZE(state->objects[CURRENT])) {
        return NULL;
    }
    PyObject *capsule = PyList_GetItemRef(state->objects[CURRENT], 0);
    return capsule == Py_None ? NULL : PyCapsule_GetPointer(capsule, NULL);
#else
    if (state->target) {
        Py_INCREF(state->target->capsule);
    }
    return state->target;
#endif
}

void release_target(Target *target)
{
    Py_DECREF(target->capsule);
}

/* Returns a name's part of a tag, or 0 if the name has no number yet. */
int64_t find_name(PyObject *numbers, PyObject *name)
{
    PyObject *number = PyUnicode_CheckExact(name) ? dict_item(numbers, name) : NULL;
    return number ? take_int(number) << NAME_SHIFT : 0;
}

/* Is `thread_tag`, for when the answer is not at hand. */
static int64_t ask_for_thread_tag(Target *target, PyObject *ident)
{
    int64_t tag = take_int(PyObject_CallMethod(target->writer, "thread_tag", "(O)", ident));
    if (ident == Py_None && tag >= 0) {
        this_thread.target_id = target->id;
        this_thread.tag = tag;
    }
    return tag;
}

/* Returns a thread's part of a tag, or -1 on an exception. `ident` is None for this thread. */
ALWAYS_INLINE int64_t thread_tag(Target *target, PyObject *ident)
{
    if (ident != Py_None && PyLong_AsUnsignedLongMask(ident) != PyThread_get_thread_ident()) {
        return ask_for_thread_tag(target, ident);
    }
    return this_thread.target_id == target->id ? this_thread.tag
                                               : ask_for_thread_tag(target, Py_None);
}
