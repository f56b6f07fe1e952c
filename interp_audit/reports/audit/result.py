"""The result of `audit`."""

from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar, Literal

from interp_audit.errors import InputError
from interp_audit.files import StrPath
from interp_audit.formatting import escape_markdown, format_count
from interp_audit.merging.audit.analysis import analyze_audit
from interp_audit.merging.audit.combining import combine_groups
from interp_audit.merging.audit.ledger import Ledger
from interp_audit.merging.audit.ledger_schema import CorpusPlan, Entry, Plan
from interp_audit.merging.audit.results import AuditAnalysis
from interp_audit.outputs.names import LEDGER_FILE
from interp_audit.outputs.reservation import OutputKind
from interp_audit.records import DataInfo, Provenance
from interp_audit.reports.audit.sections import SectionBuilder
from interp_audit.reports.audit.summary import format_audit_headlines, format_coverage_notes
from interp_audit.reports.base import Report, Section, tabulate_records
from interp_audit.reports.run_directory import AuditDirectory, RunDirectory
from interp_audit.tables import Table


class _FinishedAuditDirectory(AuditDirectory):
    def can_resume(self, path: Path) -> bool:
        """Return False: `save` needs `force`, unlike the audit itself."""
        return False


class AuditResult(AuditAnalysis, Report):
    """The tables of one or more audits, with their settings and provenance."""

    unit: ClassVar[str] = "rows"
    intervals: ClassVar[str] = "a jackknife over models, which needs at least 4 per group"

    kind: Literal["audit"] = "audit"
    format_version: int = 1
    reused: int  # the number of records that the ledger already had
    corpora: list[CorpusPlan]
    settings: dict[str, float | int | None]
    provenance: Provenance
    notes: list[str]

    @classmethod
    def from_ledgers(
        cls, ledgers: Sequence[Ledger], reused_count: int | None = None
    ) -> AuditResult:
        """Analyze the latest plan of each ledger. By default, every merge counts as reused."""
        plans = list(map(_get_plan, ledgers))
        run_names = [ledger.file.parent.name if ledger.file else "" for ledger in ledgers]
        groups = combine_groups(
            [(name, plan.groups) for name, plan in zip(run_names, plans, strict=True)]
        )
        analysis = analyze_audit(groups, _combine_entries(ledgers), plans[0].provenance.seed)
        if reused_count is None:
            reused_count = sum(bool(record.chosen) for record in analysis.records)
        return cls(
            **dict(analysis),
            reused=reused_count,
            corpora=list(dict.fromkeys(corpus for group in groups for corpus in group.corpora)),
            settings=plans[0].settings,
            provenance=_combine_provenance([plan.provenance for plan in plans]),
            notes=[*format_coverage_notes(analysis), *_collect_ledger_notes(ledgers, plans)],
        )

    def format_title(self) -> str:
        models = format_count(len(self.provenance.models), "model")
        return f"A merge audit of {models}, in {format_count(len(self.pairs), 'pair')}"

    def format_headlines(self) -> list[str]:
        return format_audit_headlines(self)

    def build_overview(self) -> list[Table]:
        builder = SectionBuilder(self, self.tables())
        loss_tables = builder.build_loss_tables(
            "n mean_delta_floor rescue accuracy margin_retained control_delta_floor"
        )
        return [*builder.build_tokenizer_tables(), *loss_tables]

    def build_sections(self) -> list[Section]:
        return SectionBuilder(self, self.tables()).build_sections()

    def tables(self) -> dict[str, Table]:
        """Return one table per list of the result. ROC curves are omitted."""
        fields = dict(self)
        tables = {name: tabulate_records(name, fields[name]) for name in AuditAnalysis.model_fields}
        test_rows = [test.model_dump(exclude={"roc"}) for test in self.predictors]
        empty_predictors = dict.fromkeys(name for pair in self.pairs for name in pair.predictors)
        pair_rows = [
            pair.model_dump(exclude={"predictors"}) | empty_predictors | pair.predictors
            for pair in self.pairs
        ]
        tables["predictors"] = Table("predictors", test_rows)
        tables["pairs"] = Table("pairs", pair_rows)
        return tables

    def _get_output_kind(self, out: StrPath) -> OutputKind:
        """Allow saving beside a ledger only if this is that ledger's result."""
        directory = Path(out).expanduser()
        if (directory / LEDGER_FILE).is_file():
            stored = AuditResult.from_ledgers([Ledger.read(directory)])
            if stored.provenance == self.provenance and stored.records == self.records:
                return _FinishedAuditDirectory()
        return RunDirectory()

    def _render_extra_files(self) -> dict[str, str]:
        """Return report.md: the page's sentences and tables, without its figures."""
        blocks = [
            f"# {escape_markdown(self.format_title())}",
            "\n".join(f"- {escape_markdown(line)}" for line in self.format_headlines()),
            *map(escape_markdown, self.notes),
        ]
        for section in self.build_sections():
            blocks += [f"## {escape_markdown(section.title)}", escape_markdown(section.caption)]
            blocks += [table.to_markdown() for table in section.tables if table]
        return {"report.md": "\n\n".join(blocks) + "\n"}


def _get_plan(ledger: Ledger) -> Plan:
    if ledger.plan is None:
        raise InputError(f"{ledger.file} has no plan yet. Run the audit, or wait for it to start.")
    return ledger.plan


def _combine_entries(ledgers: Sequence[Ledger]) -> dict[str, Entry]:
    """Return the entries of all `ledgers` by key. A failed entry never replaces a result."""
    entries = [entry for ledger in ledgers for entry in ledger.entries.values()]
    failed_first = sorted(entries, key=lambda entry: entry.status != "failed")
    return {entry.key: entry for entry in failed_first}


def _combine_provenance(provenances: Sequence[Provenance]) -> Provenance:
    """Return the first of `provenances`, with the models and the data of all."""
    models = {name: info for provenance in provenances for name, info in provenance.models.items()}
    distinct_data = list(dict.fromkeys(provenance.data for provenance in provenances))
    return provenances[0].model_copy(
        update={"models": models, "data": DataInfo.from_parts(distinct_data)}
    )


def _collect_ledger_notes(ledgers: Sequence[Ledger], plans: Sequence[Plan]) -> list[str]:
    """Return the distinct notes of `plans`, and notes on damaged lines and differing settings."""
    notes = [note for plan in plans for note in plan.notes]
    if damaged_count := sum(ledger.damaged_line_count for ledger in ledgers):
        notes.append(f"Skipped {format_count(damaged_count, 'damaged line')} of the ledger.")
    if any(plan.settings != plans[0].settings for plan in plans):
        notes.append("The runs differ in their settings. Each run's ledger records its settings.")
    return list(dict.fromkeys(notes))
