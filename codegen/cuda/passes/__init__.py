"""The passes that only a GPU needs. ``codegen/pipeline.py`` has their order."""
