"""The rows of a table that can be used."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from snugfit.data.checks.findings import Finding, Notes, is_left_out, report
from snugfit.data.schema import Schema
from snugfit.data.table import Row, Table
from snugfit.errors import DataError

_MOST_LISTED = 20


def usable_rows(table: Table, schema: Schema, skips: bool, check: Callable[[Row], object]) -> Iterator[tuple[int, Row]]:
    """Each with its index. Not those that are marked as unlabelled nor, if it `skips`, those that are refused."""
    read, notes, has_any = schema.spec.reader(table, schema, Notes(table)), Notes(table), False
    for index, row in enumerate(table.scan()):
        try:
            read(row)
            check(row)
        except DataError as error:
            if skips or is_left_out(error):
                notes.add(row[0], "unlabelled" if is_left_out(error) else "skipped-rows", str(error))
                continue
        has_any = True
        yield index, row
    findings = notes.findings(_MOST_LISTED)
    if not has_any:
        raise DataError(f"No row of {table.name} can be used. {findings[0].message}")
    report(findings)


def offering_to_skip(findings: list[Finding]) -> list[Finding]:
    """For a table that also has good rows."""
    offer = " To leave such rows out, give --skip-bad-rows."
    return [replace(one, message=one.message + offer) if one.level == "error" else one for one in findings]
