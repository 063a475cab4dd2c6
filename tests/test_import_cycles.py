"""No module imports itself by way of others, not even inside a function or only for its types."""

import grimp


def cycles(graph):
    """Return, for each import that is part of a cycle, the shortest cycle through it."""
    return [
        " -> ".join((importer, *chain))
        for importer in sorted(graph.modules)
        for imported in sorted(graph.find_modules_directly_imported_by(importer))
        if imported != importer and (chain := graph.find_shortest_chain(imported, importer))
    ]


def test_the_library_and_its_hooks_have_no_import_cycle():
    graph = grimp.build_graph("recorders", "trainer_hooks", cache_dir=None)
    assert graph.direct_import_exists(importer="recorders.__main__", imported="recorders.cli")
    assert cycles(graph) == []


def test_a_cycle_through_a_lazy_import_is_found(tmp_path, monkeypatch):
    package = tmp_path / "circular"
    package.mkdir()
    (package / "__init__.py").touch()
    (package / "a.py").write_text("from circular import b\n")
    (package / "b.py").write_text("def later():\n    from circular import a\n")
    monkeypatch.syspath_prepend(tmp_path)
    graph = grimp.build_graph("circular", cache_dir=None)
    assert "circular.a -> circular.b -> circular.a" in cycles(graph)
