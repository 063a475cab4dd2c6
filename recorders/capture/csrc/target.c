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
    Py_XDECREF(target->view);
    Py_XDECREF((PyObject *)target->cursor);
    Py_XDECREF(target->event_type);
    Py_XDECREF(target->fast_events);
    Py_XDECREF(target->value_numbers);
    Py_XDECREF(target->writer);
    PyMem_Free(target);
}

/* Returns an attribute of the writer, which must have exactly that type. */
static PyObject *typed_attribute(PyObject *writer, const char *name, PyTypeObject *type)
{
    PyObject *value = PyObject_GetAttrString(writer, name);
    if (value && Py_TYPE(value) != type) {
        Py_DECREF(value);
        return PyErr_Format(PyExc_TypeError, "the writer's %s is no %R", name, type);
    }
    return value;
}

static int fill_target(PyObject **state, Target *target, PyObject *writer)
{
    target->id = atomic_fetch_add(&target_count, 1) + 1;
    target->writer = Py_NewRef(writer);
    PyTypeObject *cursor_type = (PyTypeObject *)state[CURSOR_TYPE];
    if (!(target->cursor = (Cursor *)typed_attribute(writer, "cursor", cursor_type)) ||
        !(target->fast_events = typed_attribute(writer, "fast_events", &PyDict_Type)) ||
        !(target->value_numbers = typed_attribute(writer, "value_numbers", &PyDict_Type)) ||
        !(target->view = pin_slots(state, target->cursor, &target->slots))) {
        return -1;
    }
    Py_ssize_t position = 0;
    PyObject *event;
    if (PyDict_Next(target->fast_events, &position, &event, NULL)) {
        target->event_type = Py_NewRef((PyObject *)Py_TYPE(event));
    }
    return 0;
}

static PyObject *new_target(PyObject **state, PyObject *writer)
{
    Target *target = PyMem_Calloc(1, sizeof(Target));
    if (!target) {
        return PyErr_NoMemory();
    }
    PyObject *capsule = PyCapsule_New(target, NULL, free_target);
    if (!capsule) {
        PyMem_Free(target);
    } else if (fill_target(state, target, writer) < 0) {
        Py_CLEAR(capsule);
    }
    return capsule;
}

PyObject *attach(PyObject *module, PyObject *writer)
{
    PyObject **state = PyModule_GetState(module);
    PyObject *capsule = writer == Py_None ? Py_NewRef(Py_None) : new_target(state, writer);
    if (!capsule) {
        return NULL;
    }
    /* The old target is freed afterwards, since that may run a finalizer that records. */
    PyObject *old;
    acquire_target(state, &old);
    int status = PyList_SetItem(state[CURRENT], 0, capsule);
    Py_XDECREF(old);
    return none_unless_failed(status);
}

/* Returns the target and a new reference to its capsule, or NULL for both if there is none. */
Target *acquire_target(PyObject **state, PyObject **capsule)
{
    *capsule = NULL;
    /* As Python exits, it may empty the state or the list. */
    if (!state[CURRENT] || !Py_SIZE(state[CURRENT])) {
        return NULL;
    }
#ifdef Py_GIL_DISABLED
    PyObject *current = PyList_GetItemRef(state[CURRENT], 0);
#else
    PyObject *current = Py_NewRef(PyList_GetItem(state[CURRENT], 0));
#endif
    if (current == Py_None) {
        Py_DECREF(current);
        return NULL;
    }
    *capsule = current;
    return PyCapsule_GetPointer(current, NULL);
}

/* Says whether the object is an event that the fast path may write. */
bool find_event(Target *target, PyObject *event, FastEvent *found)
{
    if ((PyObject *)Py_TYPE(event) != target->event_type) {
        return false;
    }
    PyObject *entry = dict_item(target->fast_events, event);
    if (!entry) {
        return false;
    }
    found->code = PyLong_AsLong(PyTuple_GetItem(entry, 0));
    found->is_observed = PyTuple_GetItem(entry, 1) == Py_True;
    found->name_numbers = PyTuple_GetItem(entry, 2);
    Py_DECREF(entry);
    return true;
}

/* Returns a name's part of a tag, or 0 if the name has no number yet. */
int64_t find_name(PyObject *numbers, PyObject *name)
{
    PyObject *number = PyUnicode_CheckExact(name) ? dict_item(numbers, name) : NULL;
    return number ? take_int(number) << NAME_SHIFT : 0;
}

/* Returns a thread's part of a tag, or -1 on an exception. `ident` is None for this thread. */
int64_t thread_tag(Target *target, PyObject *ident)
{
    bool is_this_thread =
        ident == Py_None || PyLong_AsUnsignedLongMask(ident) == PyThread_get_thread_ident();
    if (is_this_thread && this_thread.target_id == target->id) {
        return this_thread.tag;
    }
    PyObject *argument = is_this_thread ? Py_None : ident;
    int64_t tag = take_int(PyObject_CallMethod(target->writer, "thread_tag", "(O)", argument));
    if (is_this_thread && tag >= 0) {
        this_thread.target_id = target->id;
        this_thread.tag = tag;
    }
    return tag;
}
