"""Softmax cross-entropy as an expert would write it for other tools, with a hand-derived gradient."""
