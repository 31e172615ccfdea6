"""The language: tensors, compute, reducers, tags and the dataflow graph."""
