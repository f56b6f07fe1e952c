"""The tables of an audit's result. Field names are the keys of `result.json` and of the CSV files.

The floor is the loss of the better parent, or in each language that of the language's parent. A
score is marked if too many of its tokens are unknown, and is then excluded from floors and means.
"""

from interp_audit.merging.audit.ledger_schema import JobStatus, LossUnit
from interp_audit.records import Interval, Record

NAIVE_METHOD = "average"  # the baseline of rescue and of the gains


class ModelScore(Record):
    """The metrics of a parent, or of a jointly trained model, in one language."""

    group: str
    model: str
    role: str  # "parent" or "joint"
    language: str
    own: bool  # whether it is this model's language
    unk_rate: float
    bytes_per_token: float
    marked: bool
    loss: float
    uniform: float  # the loss of a uniform distribution over the vocabulary
    delta_floor: float | None
    accuracy: float | None
    accuracy_marked: bool


class _MergeIdentity(Record):
    group: str
    a: str
    b: str
    method: str


class LanguageScore(_MergeIdentity):
    """The metrics of one merge in one language."""

    language: str
    anchors: bool  # whether it is the first parent's language
    unk_rate: float
    marked: bool
    loss: float
    uncharged_loss: float  # without the penalty for unknown tokens
    floor: float | None
    delta_floor: float | None
    accuracy: float | None
    ties: int | None
    accuracy_marked: bool
    parent_accuracy: float | None  # of the better parent
    margin_retained: float | None


class MergeRecord(_MergeIdentity):
    """The metrics of one merge, each a mean over the languages that are not marked."""

    status: JobStatus
    delta_floor: float | None = None
    accuracy: float | None = None
    loss: float | None = None
    floor: float | None = None
    rescue: float | None = None
    parent_accuracy: float | None = None
    margin_retained: float | None = None
    barrier: float | None = None
    imbalance: float | None = None
    control_delta_floor: float | None = None
    marked: str | None = None  # the languages that `delta_floor` excludes
    accuracy_marked: str | None = None  # the languages that `accuracy` excludes
    chosen: str | None = None
    reason: str | None = None

    @property
    def is_evaluated(self) -> bool:
        """Whether the merge was computed, even if its method is "not applicable"."""
        return self.status != "failed" and bool(self.chosen)


class CurvePoint(_MergeIdentity):
    """One point of the linear interpolation between two aligned parents."""

    share: float  # the weight of b
    loss: float
    above_chord: float  # the loss minus the interpolation of the parents' losses


class MethodSummary(Record):
    """One method's means over a group's pairs, excluding those with a marked language."""

    group: str
    method: str
    n: int
    unit: LossUnit
    mean_loss: float | None
    mean_delta_floor: float | None
    mean_delta_floor_interval: Interval
    median_delta_floor: float | None
    best_delta_floor: float | None
    worst_delta_floor: float | None
    beats_naive: int | None
    rescue: float | None
    rescue_interval: Interval
    accuracy: float | None
    accuracy_interval: Interval
    margin_retained: float | None
    margin_retained_interval: Interval
    barrier: float | None
    barrier_interval: Interval
    worst_imbalance: float | None
    control_delta_floor: float | None
    marked: int
    applicable: bool


class GroupSummary(Record):
    """A group's means. `picked` is each pair's best method of `picked_from` on the test data."""

    group: str
    varies: str | None
    parameters: int
    n: int
    unit: LossUnit
    related: int  # pairs whose weights show a common origin
    floor: float | None
    parent_accuracy: float | None
    better_parent_accuracy: float | None
    naive_delta_floor: float | None
    naive_delta_floor_interval: Interval
    picked_delta_floor: float | None
    picked_rescue: float | None
    picked_rescue_interval: Interval
    picked_from: str
    weight_cosine_body: float | None
    cka_mean: float | None
    coord_share_bnd_perm: float | None


class MethodComparison(Record):
    """The mean paired improvement of `method` over the method `against`."""

    group: str
    method: str
    against: str
    n: int
    likelihood_gain: float | None
    likelihood_gain_interval: Interval
    accuracy_gain: float | None
    accuracy_gain_interval: Interval
    spearman: float | None  # between the two gains
    spearman_interval: Interval


class Coverage(Record):
    """The number of jobs of one category, by status."""

    group: str
    cells: str  # the category: a method, "parents", "predictors" or "curves"
    planned: int
    done: int
    failed: int
    not_applicable: int
    waiting: int
    reason: str | None


class PairRecord(Record):
    """The predictors of a pair of parents, and the outcomes that they are tested against."""

    group: str
    a: str
    b: str
    relation: str | None
    predictors: dict[str, float | None]
    picked: str | None  # the best alignment method on the test data
    rescue: float | None
    delta_floor: float | None


class PredictorTest(Record):
    """How well one predictor ranks a group's pairs by one outcome."""

    group: str
    held_out: str | None  # "seed" or "size"; None if there is only a rank correlation
    outcome: str
    predictor: str
    n: int
    spearman: float | None
    auroc: float | None = None
    null_mean: float | None = None
    p: float | None = None
    q: float | None = None
    roc: list[tuple[float, float]] = []


class AuditAnalysis(Record):
    """All tables of an audit."""

    records: list[MergeRecord]
    summary: list[MethodSummary]
    groups: list[GroupSummary]
    models: list[ModelScore]
    languages: list[LanguageScore]  # only of groups whose loss is per byte
    curves: list[CurvePoint]
    pairs: list[PairRecord]
    gains: list[MethodComparison]  # against the naive merge
    repair: list[MethodComparison]  # against the same method without REPAIR
    predictors: list[PredictorTest]
    coverage: list[Coverage]

    def list_scaling_groups(self) -> list[GroupSummary]:
        """Return the groups that are neither controls nor multilingual, smallest model first."""
        groups = [g for g in self.groups if g.n and not g.varies and g.unit == "nats/token"]
        return sorted(groups, key=lambda group: group.parameters)
