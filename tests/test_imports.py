"""Modules import each other one way only. import-linter holds the same between packages."""

import grimp
import networkx


def test_no_modules_import_each_other_at_run_time():
    graph = grimp.build_graph("tedsl", exclude_type_checking_imports=True, cache_dir=None)
    assert "tedsl.codegen.pipeline" in graph.modules
    imports = networkx.DiGraph(
        {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    )
    cycles = [sorted(part) for part in networkx.strongly_connected_components(imports) if len(part) > 1]
    assert cycles == []
