"""The proxy's packages call into each other, so its modules are checked for import circles one by one."""

import graphlib

import grimp


def test_no_modules_of_the_proxy_import_each_other_in_a_circle():
    graph = grimp.build_graph("outgate", cache_dir=None)  # with lazy imports, and those for type checking
    modules = graph.find_descendants("outgate.proxy")
    assert "outgate.proxy.pipeline" in modules
    imports = {module: graph.find_modules_directly_imported_by(module) & modules for module in modules}
    graphlib.TopologicalSorter(imports).prepare()  # raises CycleError, which names the circle
