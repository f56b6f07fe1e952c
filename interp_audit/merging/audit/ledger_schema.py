"""The lines of a ledger: plans, which list the requested jobs, and one entry per computed job.

A job's key is a hash of every input that affects its result. Names are not part of it.
"""

from typing import Literal

from interp_audit.merging.vocabulary import MAX_UNKNOWN_RATE
from interp_audit.records import DataInfo, ModelInfo, Provenance, Record

FORMAT_VERSION = 1

JobKind = Literal["parent", "pair", "merge", "curve"]
JobStatus = Literal["done", "failed", "not applicable"]
LossUnit = Literal["nats/token", "nats/byte"]


class Score(Record):
    """The metrics of one model on one evaluation dataset."""

    nats_per_token: float
    nats_per_byte: float
    uncharged_nats_per_byte: float  # without the penalty for unknown tokens
    bytes_per_token: float
    unk_rate: float
    accuracy: float | None = None
    ties: int | None = None
    pairs_unk_rate: float = 0

    def get_loss(self, unit: LossUnit) -> float:
        return self.nats_per_token if unit == "nats/token" else self.nats_per_byte

    @property
    def is_loss_marked(self) -> bool:
        """Whether the text has too many unknown tokens for the loss to be reliable."""
        return self.unk_rate >= MAX_UNKNOWN_RATE

    @property
    def is_accuracy_marked(self) -> bool:
        """Whether the minimal pairs have too many unknown tokens for a reliable accuracy."""
        return self.pairs_unk_rate >= MAX_UNKNOWN_RATE


class Entry(Record):
    """The outcome of one job. Its `kind` determines which of the optional fields are set."""

    format_version: int = FORMAT_VERSION
    kind: JobKind
    key: str
    a: str
    b: str | None = None
    method: str | None = None
    status: JobStatus = "done"
    reason: str | None = None
    seconds: float = 0
    scores: dict[str, Score] = {}  # by dataset key
    chosen: str | None = None  # the method that ran, with `auto` replaced by its choice
    imbalance: float | None = None
    control: dict[str, Score] = {}  # of the first parent, after the same training as the merge
    losses: list[tuple[float, float]] = []  # a curve: (the second parent's weight, nats per token)
    predictors: dict[str, float | None] = {}
    relation: str | None = None


class CorpusPlan(Record):
    """Describes an evaluation dataset: the text and the minimal pairs of one language."""

    key: str
    name: str
    data: DataInfo
    minimal_pairs: DataInfo | None


class ModelPlan(Record):
    name: str
    id: str
    info: ModelInfo
    vocabulary: int  # the tokenizer's size
    corpus: str | None  # the dataset key of its language; None for a jointly trained model
    scores: dict[str, str]  # job keys, by dataset key


class PairPlan(Record):
    a: str
    b: str
    key: str | None  # of the predictor job; None if the parents are incompatible
    merges: dict[str, str]  # job keys, by method
    curves: dict[str, str]  # job keys, by method
    refused: dict[str, str]  # the reason, for each method that does not apply


class GroupPlan(Record):
    name: str
    varies: str | None  # in a control group, what differs between its models
    unit: LossUnit
    context: int
    conditions: str  # a fingerprint of its data and settings
    methods: list[str]
    corpora: list[CorpusPlan]
    models: list[ModelPlan]  # the parents
    joint: ModelPlan | None
    pairs: list[PairPlan]

    @property
    def evaluated_models(self) -> list[ModelPlan]:
        """The parents, and the jointly trained model if there is one."""
        return [*self.models, self.joint] if self.joint else self.models


class Plan(Record):
    """The groups and settings of one call of `audit`."""

    format_version: int = FORMAT_VERSION
    kind: Literal["plan"] = "plan"
    groups: list[GroupPlan]
    settings: dict[str, float | int | None]
    provenance: Provenance
    notes: list[str]
