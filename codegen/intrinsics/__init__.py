"""Replace tensorized loops by the instructions that they stand for."""
