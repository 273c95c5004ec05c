"""A table without the rows that cannot be used."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from snugfit.data.checks.findings import Finding, Notes, is_left_out, report
from snugfit.data.schema import Schema
from snugfit.data.table import Row, Table
from snugfit.errors import DataError

_MOST_LISTED = 20


def usable_rows(table: Table, schema: Schema, skips: bool, check: Callable[[Row], object] = bool) -> Table:
    """Without the rows that are marked as unlabelled and, if it `skips`, those that the task or `check` refuses."""

    def scan() -> Iterator[Row]:
        read, notes, kept = schema.spec.reader(table, schema, Notes(table)), Notes(table), 0
        for row in table.scan():
            try:
                read(row)
                check(row)
            except DataError as error:
                if skips or is_left_out(error):
                    notes.add(row[0], "unlabelled" if is_left_out(error) else "skipped-rows", str(error))
                    continue
            kept += 1
            yield row
        findings = notes.findings(_MOST_LISTED)
        if not kept:
            raise DataError(f"No row of {table.name} can be used. {findings[0].message}")
        report(findings)

    return replace(table, scan=scan)


def offering_to_skip(findings: list[Finding]) -> list[Finding]:
    """For a table that also has good rows."""
    offer = " To leave such rows out, give --skip-bad-rows."
    return [replace(one, message=one.message + offer) if one.level == "error" else one for one in findings]
