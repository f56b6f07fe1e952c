"""Parse and validate a merge method: a sequence of steps joined by `+`."""

from dataclasses import dataclass

from interp_audit.errors import InputError

VOCABULARY_STEPS = ("vocab", "union")
ALIGNERS = ("permute", "procrustes", "rotate", "learned")
_EMBEDDING_ALIGNERS = ("embed", "embed-units")
TASK_VECTOR_OPERATORS = ("task-arithmetic", "ties", "dare")
OPERATORS = ("average", "slerp", *TASK_VECTOR_OPERATORS)
STREAMED_METHODS = f"{', '.join(OPERATORS[:-1])} or {OPERATORS[-1]}"  # for error messages
CORRECTIONS = ("repair", "refit", "select")
_SINGLE_TOKENIZER_STEPS = ("learned", "repair", *TASK_VECTOR_OPERATORS)
# A method has at most one step of each kind, in this order. The keys are the fields of `Recipe`.
_STEPS_BY_KIND = {
    "vocabulary": VOCABULARY_STEPS,
    "aligner": (*ALIGNERS, *_EMBEDDING_ALIGNERS),
    "forced": ("forced",),
    "operator": (*OPERATORS, "auto"),
    "correction": CORRECTIONS,
    "polish": ("polish",),
    "distill": ("distill",),
}
_KIND_ORDER = list(_STEPS_BY_KIND)
_KIND_BY_STEP = {step: kind for kind, steps in _STEPS_BY_KIND.items() for step in steps}

# The merging study's names for methods.
CROSS_TOKENIZER_ALIASES = {
    "M1a_vocab_avg": "vocab",
    "M1b_vocab_perm_avg": "vocab+permute",
    "M1c_vocab_orth_avg": "vocab+procrustes",
    "M1d_vocab_perm_forced": "vocab+permute+forced",
    "M1e_vocab_orth_forced": "vocab+procrustes+forced",
    "M1f_perm_novocab": "permute",
    "M1g_emb_procrustes": "vocab+embed",
    "M1h_emb_proc_units": "vocab+embed-units",
}
METHOD_ALIASES = {
    **CROSS_TOKENIZER_ALIASES,
    "M0_naive_avg": "average",
    "M1_perm_avg": "permute",
    "M1_orth_avg": "procrustes",
    "M2_task_arith": "task-arithmetic",
    "M3_ties": "ties",
    "M4_perm_repair": "permute+repair",
    "M5_naive_repair": "average+repair",
}
# Each alias in lower case, and its number, such as "m0". The number "m1" would be ambiguous.
_METHOD_BY_ALIAS = {
    key: method
    for alias, method in METHOD_ALIASES.items()
    for key in (alias.lower(), alias.lower().partition("_")[0])
    if key != "m1"
}


def is_method_alias(method: str) -> bool:
    """Return whether `method` is one of `METHOD_ALIASES`, by its name or its number."""
    return str(method).strip().lower() in _METHOD_BY_ALIAS


def _split_steps(method: str) -> list[str]:
    """Split `method` into step names in canonical spelling, expanding aliases."""
    parts = [part.strip().lower() for part in str(method).strip().lstrip("+").split("+")]
    expanded = "+".join(_METHOD_BY_ALIAS.get(part, part) for part in parts)
    return expanded.replace("_", "-").split("+")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A parsed method. Each field is the name of its step, or "" if there is none."""

    vocabulary: str = ""
    aligner: str = ""
    forced: str = ""  # keep every transform of an alignment, even if it increases the distance
    operator: str = "average"
    correction: str = ""
    polish: str = ""
    distill: str = ""

    @classmethod
    def parse(cls, method: str) -> Recipe:
        """Return the recipe of a method such as "rotate+select" or "M3_ties", if it is valid."""
        step_by_kind: dict[str, str] = {}
        previous_kind = _KIND_ORDER[0]
        for step in _split_steps(method):
            kind = _KIND_BY_STEP.get(step)
            if kind is None:
                choices = ", ".join(_KIND_BY_STEP)
                raise InputError(f"Unknown step {step!r} in a method. Join these by +: {choices}.")
            if kind in step_by_kind:
                raise InputError(f"A method cannot have both {step_by_kind[kind]} and {step}.")
            if _KIND_ORDER.index(kind) < _KIND_ORDER.index(previous_kind):
                raise InputError(
                    f"In a method, {step} must come before {step_by_kind[previous_kind]}."
                )
            step_by_kind[kind] = step
            previous_kind = kind
        recipe = cls(**step_by_kind)
        recipe._validate_combination()
        return recipe

    def _validate_combination(self) -> None:
        """Raise if a step lacks its prerequisite, or conflicts with another step."""
        if self.operator == "auto" and (self.aligner or self.correction):
            raise InputError("Method 'auto' selects its own aligner and correction. Remove them.")
        if self.forced and self.aligner not in ("permute", "procrustes"):
            raise InputError(
                "Step 'forced' requires aligner 'permute' or 'procrustes', whose distance test it "
                "disables."
            )
        if self.aligner and self.needs_base:
            raise InputError(
                f"Operator {self.operator!r} requires the parents in the basis of their base "
                f"model, which aligner {self.aligner!r} would change. Use only one of them."
            )
        if self.uses_regression and self.operator != "average":
            raise InputError(
                f"Correction {self.correction!r} requires operator 'average', got "
                f"{self.operator!r}."
            )
        if self.polish and not self.uses_regression:
            raise InputError("Step 'polish' requires correction 'refit' or 'select'.")
        if self.aligner in _EMBEDDING_ALIGNERS and not self.vocabulary:
            raise InputError(f"Aligner {self.aligner!r} requires the step 'vocab' or 'union'.")
        unsupported = [step for step in self._steps if step in _SINGLE_TOKENIZER_STEPS]
        if self.vocabulary and unsupported:
            raise InputError(
                f"Step {unsupported[0]!r} requires a single tokenizer, so it cannot follow "
                f"{self.vocabulary!r}."
            )
        if self.vocabulary == "vocab" and self.uses_regression:
            raise InputError(
                f"Correction {self.correction!r} requires the tokens of all parents. Use 'union' "
                "instead of 'vocab'."
            )

    @property
    def _steps(self) -> list[str]:
        """The names of its steps, in the order of a method string."""
        steps = (
            self.vocabulary,
            self.aligner,
            self.forced,
            self.operator,
            self.correction,
            self.polish,
            self.distill,
        )
        return [step for step in steps if step]

    @property
    def needs_base(self) -> bool:
        return self.operator in TASK_VECTOR_OPERATORS

    @property
    def uses_base(self) -> bool:
        """Whether it uses a base model if there is one."""
        return self.needs_base or self.operator == "auto"

    @property
    def uses_regression(self) -> bool:
        return self.correction in ("refit", "select")

    @property
    def needs_training(self) -> bool:
        return bool(self.distill) or self.aligner == "learned"

    @property
    def needs_symmetries(self) -> bool:
        return bool(self.aligner) or self.uses_regression

    @property
    def is_midpoint(self) -> bool:
        """Whether the merge lies on the line between the parents, once they are aligned."""
        return self == Recipe(aligner=self.aligner, forced=self.forced)

    @property
    def is_m1_alias(self) -> bool:
        """Whether it is one of the merging study's alignment methods, M1 to M1h."""
        return any(
            alias.startswith("M1") and method == str(self)
            for alias, method in METHOD_ALIASES.items()
        )

    @property
    def is_streamable(self) -> bool:
        """Whether it needs no activations, and so can merge one tensor at a time."""
        return self == Recipe(operator=self.operator) and self.operator != "auto"

    def validate_steps_option(self, is_set: bool) -> None:
        """Raise if the option `steps` is set although this method trains nothing."""
        if is_set and not self.needs_training:
            raise InputError(f"{self} takes no `steps`, which is for learned and distill.")

    def estimate_model_copies(self, parent_count: int) -> int:
        """Estimate the peak memory of this method, in multiples of one model's size."""
        may_align = self.needs_symmetries or self.operator == "auto"
        copies = parent_count * (3 if may_align else 1) + 2
        if self.distill:
            return copies + 8
        if self.aligner == "learned":
            return copies + 4 * parent_count
        return copies

    def __str__(self) -> str:
        """Return the method string. An aligner or a vocabulary step implies `average`."""
        implies_average = self.aligner or self.vocabulary
        return "+".join(step for step in self._steps if not (implies_average and step == "average"))
