"""The effect of perturbations on predictions, and agreement between models."""
