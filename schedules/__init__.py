"""The schedule value, its primitives and their legality, traces and templates."""
