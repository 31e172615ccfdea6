"""The fusion planner: what is stored, what is computed again, and which stages share loops."""
