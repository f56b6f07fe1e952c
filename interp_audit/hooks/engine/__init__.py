"""The batched forward pass with interventions. `core` describes the algorithm."""
