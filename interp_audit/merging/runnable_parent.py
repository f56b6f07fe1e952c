"""A parent with the `FunctionalModel` that runs it under its rotary, window and norm settings."""

from dataclasses import dataclass

from interp_audit.hooks.engine.sequence_packing import PackedSequences
from interp_audit.hooks.functional_model import FunctionalModel
from interp_audit.merging.calibration import Parent
from interp_audit.merging.config_differences import find_config_differences


@dataclass
class RunnableParent(Parent):
    functional_model: FunctionalModel

    @classmethod
    def from_parent(cls, parent: Parent, functional_model: FunctionalModel) -> RunnableParent:
        """Share the merge's `functional_model`, unless the config of `parent` changes outputs."""
        differences = find_config_differences(functional_model.template.config, parent.model.config)
        if any(key != "vocab_size" for key, _, _ in differences):
            template = functional_model.to_lazy_checkpoint(parent.weights, parent.model)
            functional_model = FunctionalModel(template)
        return cls(parent.model, parent.weights, parent.sample_cache, functional_model)

    def sample_sequences(
        self, functional_model: FunctionalModel, purpose: str, shape: tuple[int, int], seed: int
    ) -> PackedSequences:
        """Sample with `self.functional_model`, and not with the merge's `functional_model`."""
        return super().sample_sequences(self.functional_model, purpose, shape, seed)
