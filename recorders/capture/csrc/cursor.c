/* Claims the ring's slots and fills them. */
#include "writer.h"

#define ROOM_CHECKS_PER_TURN 8

unsigned fork_count;

/* The stable ABI of 3.10 has no Py_buffer. It has this, which later headers no longer declare. */
PyAPI_FUNC(int) PyObject_AsWriteBuffer(PyObject *, void **, Py_ssize_t *);
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

/* Returns a memoryview of the ring's buffer. `slots` is valid for as long as that lives. */
PyObject *pin_slots(State *state, Cursor *cursor, Slot **slots)
{
    PyObject *buffer = PyObject_GetAttr(cursor->ring, state->objects[STR_BUFFER]);
    PyObject *view = buffer ? PyMemoryView_FromObject(buffer) : NULL;
    Py_XDECREF(buffer);
    void *start;
    Py_ssize_t size;
    if (!view || PyObject_AsWriteBuffer(view, &start, &size) < 0) {
        Py_XDECREF(view);
        return NULL;
    }
    if ((size_t)size / sizeof(Slot) < cursor->slot_count || (uintptr_t)start % _Alignof(Slot)) {
        Py_DECREF(view);
        return PyErr_Format(PyExc_ValueError, "the ring's buffer is too short or not aligned");
    }
    *slots = start;
    return view;
}

/* Returns the first one's sequence number. */
static uint64_t claim_slots(Cursor *cursor, size_t count)
{
#ifdef Py_GIL_DISABLED
    return atomic_fetch_add_explicit(&cursor->claimed_slots, count, memory_order_relaxed);
#else
    /* The GIL makes this atomic already. */
    uint64_t first = atomic_load_explicit(&cursor->claimed_slots, memory_order_relaxed);
    atomic_store_explicit(&cursor->claimed_slots, first + count, memory_order_relaxed);
    return first;
#endif
}

/* Writes records with no other between them. Returns the last one's sequence number, or -1 if
 * `check_room` raised. */
ALWAYS_INLINE int64_t write_records(Cursor *cursor, Slot *slots, int64_t mono_ns,
                                    const Record *records, size_t count)
{
    if (cursor->fork_count != fork_count) {
        return 0;
    }
    uint64_t before = claim_slots(cursor, count);
    uint64_t after = before + count;
    for (size_t index = 0; index < count; index++) {
        uint64_t number = before + index + 1;
        Slot *slot = &slots[number & (cursor->slot_count - 1)];
        /* If the process is killed here, the slot must not pass for the record that it held. */
        atomic_store_explicit(&slot->position, 0, memory_order_relaxed);
        atomic_thread_fence(memory_order_release);
        atomic_store_explicit(&slot->mono_ns, mono_ns, memory_order_relaxed);
        atomic_store_explicit(&slot->argument, records[index].argument, memory_order_relaxed);
        atomic_store_explicit(&slot->tag, records[index].tag, memory_order_relaxed);
        atomic_store_explicit(&slot->position, number * sizeof(Slot), memory_order_release);
    }
    uint64_t slots_between_checks = cursor->slot_count / ROOM_CHECKS_PER_TURN;
    if ((after & (slots_between_checks - 1)) < count) {
        PyObject *result = PyObject_CallFunction(cursor->check_room, "L", (long long)after);
        if (!result) {
            return -1;
        }
        Py_DECREF(result);
    }
    return (int64_t)after - 1;
}

/* Writes to the ring's present buffer, which is a private one once the ring is closed. */
static PyObject *write_to_ring(PyObject *self, int64_t mono_ns, const Record *records, size_t count)
{
    Slot *slots = NULL;
    State *state = PyType_GetModuleState(Py_TYPE(self));
    PyObject *view = state ? pin_slots(state, (Cursor *)self, &slots) : NULL;
    if (!view) {
        return NULL;
    }
    int64_t sequence = write_records((Cursor *)self, slots, mono_ns, records, count);
    Py_DECREF(view);
    return sequence < 0 ? NULL : PyLong_FromLongLong(sequence);
}

static PyObject *cursor_write(PyObject *self, PyObject *args)
{
    long long mono_ns, argument, tag;
    if (!PyArg_ParseTuple(args, "LLL", &mono_ns, &argument, &tag)) {
        return NULL;
    }
    return write_to_ring(self, mono_ns, &(Record){.argument = argument, .tag = tag}, 1);
}

static PyObject *cursor_write_together(PyObject *self, PyObject *args)
{
    long long mono_ns;
    PyObject *pairs;
    if (!PyArg_ParseTuple(args, "LO!", &mono_ns, &PyList_Type, &pairs)) {
        return NULL;
    }
    Py_ssize_t count = PyList_Size(pairs);
    Record *records = PyMem_Malloc(count * sizeof(Record));
    if (!records) {
        return PyErr_NoMemory();
    }
    bool is_valid = true;
    for (Py_ssize_t index = 0; is_valid && index < count; index++) {
        long long argument = 0, tag = 0;
        PyObject *pair = PySequence_GetItem(pairs, index);
        is_valid = pair && PyArg_ParseTuple(pair, "LL", &argument, &tag);
        Py_XDECREF(pair);
        records[index] = (Record){.argument = argument, .tag = tag};
    }
    PyObject *sequence = is_valid ? write_to_ring(self, mono_ns, records, count) : NULL;
    PyMem_Free(records);
    return sequence;
}

static PyObject *cursor_claim(PyObject *self, PyObject *Py_UNUSED(args))
{
    return PyLong_FromUnsignedLongLong(claim_slots((Cursor *)self, 1));
}

static PyObject *cursor_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    PyObject *ring, *check_room;
    if (!PyArg_ParseTuple(args, "OO", &ring, &check_room)) {
        return NULL;
    }
    int64_t slot_count = take_int(PyObject_GetAttrString(ring, "slot_count"));
    if (PyErr_Occurred()) {
        return NULL;
    }
    if (slot_count < ROOM_CHECKS_PER_TURN || slot_count & (slot_count - 1)) {
        return PyErr_Format(PyExc_ValueError, "a ring's slots must be a power of two, from 8");
    }
    Cursor *cursor = (Cursor *)PyType_GenericAlloc(type, 0);
    if (cursor) {
        cursor->slot_count = slot_count;
        cursor->fork_count = fork_count;
        cursor->ring = Py_NewRef(ring);
        cursor->check_room = Py_NewRef(check_room);
    }
    return (PyObject *)cursor;
}

static int cursor_traverse(PyObject *self, visitproc visit, void *arg)
{
    Py_VISIT(Py_TYPE(self));
    Py_VISIT(((Cursor *)self)->ring);
    Py_VISIT(((Cursor *)self)->check_room);
    return 0;
}

static void cursor_dealloc(PyObject *self)
{
    PyObject *type = (PyObject *)Py_TYPE(self);
    PyObject_GC_UnTrack(self);
    Py_XDECREF(((Cursor *)self)->ring);
    Py_XDECREF(((Cursor *)self)->check_room);
    PyObject_GC_Del(self);
    Py_DECREF(type);
}

static PyMethodDef cursor_methods[] = {
    {"write", cursor_write, METH_VARARGS, "Writes one record, and returns its sequence number."},
    {"write_together", cursor_write_together, METH_VARARGS,
     "Writes pairs of an argument and a tag, with no other record between them."},
    {"claim", cursor_claim, METH_NOARGS, "Claims a slot, and returns its sequence number."},
    {NULL, NULL, 0, NULL},
};

static PyType_Slot cursor_slots[] = {
    {Py_tp_doc, "The place at which a ring is written next."},
    {Py_tp_new, cursor_new},
    {Py_tp_traverse, cursor_traverse},
    {Py_tp_dealloc, cursor_dealloc},
    {Py_tp_methods, cursor_methods},
    {0, NULL},
};

PyType_Spec cursor_spec = {
    .name = "recorders.capture._c_writer.Cursor",
    .basicsize = sizeof(Cursor),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .slots = cursor_slots,
};
