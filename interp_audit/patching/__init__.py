"""Text perturbations: their effect on predictions, agreement between models, and patching."""
