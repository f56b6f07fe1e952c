"""The hooked model, its hook sites, tokenization, and the engine that runs it."""
