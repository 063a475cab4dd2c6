/* `phase` and `section`, and entering and leaving what they return. */
#include "writer.h"

typedef struct {
    PyObject_HEAD
    /* It belongs to `module`. */
    State *state;
    PyObject *module;
    PyObject *start;
    PyObject *end;
    PyObject *name;
} Marker;

/* Returns the block from the cache. Any other call goes to Python, which fills the cache. */
PyObject *find_block(Function *function, PyObject *const *args, size_t count, PyObject *keywords)
{
    count = positional_count(count);
    PyObject *block = NULL;
    if (count == 1 && !keywords && PyUnicode_CheckExact(args[0])) {
        block = dict_item(function->cache, args[0]);
    }
    return block ? block : call_original(function, args, count, keywords);
}

/* Returns 1 if an observer will write the event itself, 0 if not, and -1 on an exception. */
static int offer_to_observer(State *state, Target *target, PyObject *event, PyObject *name)
{
    PyObject *observer = PyObject_GetAttr(target->writer, state->objects[STR_OBSERVER]);
    if (!observer) {
        return -1;
    }
    int is_taken = 0;
    if (observer != Py_None) {
        PyObject *method = state->objects[STR_SPAN_EVENT];
        PyObject *answer = PyObject_CallMethodObjArgs(observer, method, event, name, Py_True, NULL);
        is_taken = answer ? PyObject_IsTrue(answer) : -1;
        Py_XDECREF(answer);
    }
    Py_DECREF(observer);
    return is_taken;
}

/* Returns the event's tag on this thread, or -1 on an exception. */
static int64_t block_tag(Target *target, PyObject *event, PyObject *name)
{
    const FastEvent *found = find_event(target, event);
    if (found) {
        int64_t name_tag = found->name_numbers ? find_name(found->name_numbers, name) : 0;
        if (name_tag || name == Py_None) {
            int64_t thread = thread_tag(target, Py_None);
            return thread < 0 ? -1 : found->code | name_tag | thread;
        }
    }
    return take_int(PyObject_CallMethod(target->writer, "tag", "OO", event, name));
}

/* Records the start or the end. Returns a negative number on an exception. */
static int64_t mark(Marker *marker, PyObject *event)
{
    Target *target = marker->state ? acquire_target(marker->state) : NULL;
    if (!target) {
        return 0;
    }
    int64_t status = 0;
    if (target->may_have_observer) {
        status = offer_to_observer(marker->state, target, event, marker->name);
    }
    if (status == 0) {
        Record record = {.argument = NO_STEP, .tag = block_tag(target, event, marker->name)};
        int64_t mono_ns = record.tag < 0 ? -1 : event_time(target);
        status = -1;
        if (mono_ns != -1 || !PyErr_Occurred()) {
            status = write_records(target->cursor, target->slots, mono_ns, &record, 1);
        }
    }
    release_target(target);
    return status;
}

static PyObject *marker_enter(PyObject *self, PyObject *Py_UNUSED(args))
{
    return none_unless_failed(mark((Marker *)self, ((Marker *)self)->start));
}

static PyObject *marker_exit(PyObject *self, PyObject *const *args, Py_ssize_t count)
{
    if (count != 3) {
        return PyErr_Format(PyExc_TypeError, "__exit__() takes 3 arguments, not %zd", count);
    }
    if (mark((Marker *)self, ((Marker *)self)->end) < 0) {
        return NULL;
    }
    if (args[1] != Py_None) {
        PyObject *result = PyObject_CallMethod(self, "raised", "(O)", args[1]);
        if (!result) {
            return NULL;
        }
        Py_DECREF(result);
    }
    return Py_NewRef(Py_None);
}

static PyObject *marker_raised(PyObject *Py_UNUSED(self), PyObject *Py_UNUSED(exception))
{
    return Py_NewRef(Py_None);
}

static int marker_init(PyObject *self, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    Marker *marker = (Marker *)self;
    PyObject *start, *end, *name;
    if (!PyArg_ParseTuple(args, "(OO)O", &start, &end, &name)) {
        return -1;
    }
    if (marker->module) {
        PyErr_SetString(PyExc_TypeError, "a marker cannot be changed");
        return -1;
    }
    /* A subclass belongs to no module, so this finds the class that is defined here. */
    PyTypeObject *type = Py_TYPE(self);
    while (PyType_GetSlot(type, Py_tp_base) != &PyBaseObject_Type) {
        type = PyType_GetSlot(type, Py_tp_base);
    }
    PyObject *module = PyType_GetModule(type);
    if (!module) {
        return -1;
    }
    marker->start = Py_NewRef(start);
    marker->end = Py_NewRef(end);
    marker->name = Py_NewRef(name);
    marker->module = Py_NewRef(module);
    marker->state = PyModule_GetState(module);
    return 0;
}

static int marker_traverse(PyObject *self, visitproc visit, void *arg)
{
    Marker *marker = (Marker *)self;
    Py_VISIT(Py_TYPE(self));
    Py_VISIT(marker->module);
    Py_VISIT(marker->start);
    Py_VISIT(marker->end);
    Py_VISIT(marker->name);
    return 0;
}

static void marker_dealloc(PyObject *self)
{
    Marker *marker = (Marker *)self;
    PyTypeObject *type = Py_TYPE(self);
    PyObject_GC_UnTrack(self);
    Py_XDECREF(marker->module);
    Py_XDECREF(marker->start);
    Py_XDECREF(marker->end);
    Py_XDECREF(marker->name);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
    Py_DECREF((PyObject *)type);
}

static PyMethodDef marker_methods[] = {
    {"__enter__", marker_enter, METH_NOARGS, NULL},
    {"__exit__", (PyCFunction)(void (*)(void))marker_exit, METH_FASTCALL, NULL},
    {"raised", marker_raised, METH_O, "Is called when an exception leaves the block."},
    {NULL, NULL, 0, NULL},
};

static PyType_Slot marker_slots[] = {
    {Py_tp_doc, "Records the start and the end of a phase or section."},
    {Py_tp_init, marker_init},
    {Py_tp_traverse, marker_traverse},
    {Py_tp_dealloc, marker_dealloc},
    {Py_tp_methods, marker_methods},
    {0, NULL},
};

PyType_Spec marker_spec = {
    .name = "recorders.capture._c_writer.Marker",
    .basicsize = sizeof(Marker),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
    .slots = marker_slots,
};
