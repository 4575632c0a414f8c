/* The extension module cachefs.native._native, which gathers the methods of each folder. */
#include "methods.h"

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = -1};

PyMODINIT_FUNC PyInit__native(void) {
    if (PyType_Ready(&payload_type)) return NULL;
    PyObject *module = PyModule_Create(&definition);
    PyMethodDef *tables[] = {
        journal_methods,
        engine_methods,
        index_methods,
        transfer_methods,
        write_methods,
        fetch_methods,
        small_methods,
        cold_methods,
        create_methods,
        fuse_methods,
        NULL,
    };
    for (PyMethodDef **table = tables; module && *table; table++)
        if (PyModule_AddFunctions(module, *table)) Py_CLEAR(module);
    if (module && add_node_types(module)) Py_CLEAR(module);
    return module;
}
