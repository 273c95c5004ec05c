"""The report and the comparison in Chromium, at a desktop's and a phone's size."""

import random
import shutil
from collections import Counter

import pytest

import snugfit
from snugfit.metrics import confusions
from snugfit.reporting.pages import write_page
from snugfit.reporting.stored import StoredRun
from tests import tiny
from tests.browser import fits_its_width
from tests.reporting.rows import altered

LABELS = ["card", "card lost", "card_lost", '"card" <i>\'s', "1", "11", "a_very_long_label_" * 4]
LABELS += [f"topic {n}" for n in range(33)]
STYLE = "(one, names) => names.map((name) => getComputedStyle(one)[name])"


@pytest.fixture(scope="module")
def confused(tmp_path_factory, model, device):
    """A classifier with more errors than it keeps. Returns it, and the pair of labels on each line of its test file."""
    folder, generator = tmp_path_factory.mktemp("confused"), random.Random(0)
    rows = [{"text": f"w{n % 40}", "label": LABELS[n % 40]} for n in range(240)]
    test = [{"text": f"w{generator.randrange(40)}", "label": generator.choice(LABELS)} for _ in range(900)]
    test += [{"text": "w1", "label": "card"}] * 60 + [{"text": "w0", "label": "card lost"}] * 15 + rows[:40]
    files = [tiny.write_csv(folder / name, own) for name, own in (("cards.csv", rows), ("cards-test.csv", test))]
    settings = {"model": model, "device": device, "lr": 1e-2, "epochs": 8, "batch_size": 32, "quiet": True}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(confusions, "_MOST_KEPT", 400)
        run = snugfit.train(files[0], test=files[1], out=folder / "a" / "run", **settings)
    given = zip(test, run.predict(test), strict=True)
    return run.path, {line: (row["label"], found["label"]) for line, (row, found) in enumerate(given, 2)}


def shown_lines(tab):
    return {int(text.rpartition(" ")[2]) for text in tab.locator("#errors .case:visible > small").all_text_contents()}


def is_on_screen(tab, locator):
    box, size = locator.bounding_box(), tab.viewport_size
    return 0 <= box["x"] <= size["width"] - box["width"] and 0 <= box["y"] <= size["height"] - box["height"]


def scrolls_sideways(tab, selector):
    boxes = tab.locator(f"{selector}, {selector} .scroll")
    return boxes.evaluate_all("(all) => all.some((one) => one.scrollWidth > one.clientWidth)")


def test_reports_open_with_no_error_and_no_request(runs, confused, tmp_path, tab):
    pages = [
        snugfit.report(*runs.values(), out=tmp_path / "c.html"),
        *(folder / "report.html" for folder in (confused[0], *reversed(runs.values()))),
    ]
    for path in pages:
        tab.goto(path.as_uri())
        assert fits_its_width(tab)
        assert is_on_screen(tab, tab.locator(".lead").first)
        assert not any(scrolls_sideways(tab, part) for part in ("#verdict", "#scores", "#labels"))
    shown = tab.locator("#errors .case:visible")
    everything = shown.count()
    tab.fill("#errors input", "W12")
    assert 0 < shown.count() < everything
    assert tab.requested == [path.as_uri() for path in pages]


def test_a_class_a_pair_and_a_cell_lead_to_exactly_their_rows(confused, tab):
    folder, pairs = confused
    run = StoredRun.open(folder)
    labels, kept = run.record.schema["labels"], {case["line"] for case in run.scored["cases"]}
    counts = Counter(pair for pair in pairs.values() if pair[0] != pair[1])
    tab.goto((folder / "report.html").as_uri())
    bar = tab.locator(".filter")

    def check(control, true=None, found=None):
        control.dispatch_event("click")
        wanted = {n for n, (t, f) in pairs.items() if t != f and true in (None, t) and found in (None, f)}
        assert shown_lines(tab) == wanted & kept
        said = bar.text_content()
        assert all(f"“{label}”" in said for label in (true, found) if label)
        assert (f": {len(wanted & kept)} of {len(wanted)} rows" in said) == (0 < len(wanted & kept) < len(wanted))
        return wanted & kept

    def cell(true, found):
        row = tab.locator(".matrix tr").nth(labels.index(true) + 1 if true else 0)
        return row.locator("td, th").nth(labels.index(found) + 1 if found else 0)

    for label in LABELS[:6]:
        row = tab.locator(f"#labels tr:has([data-true='{labels.index(label)}'])")
        assert row.locator("button").first.text_content() == label
        assert check(row.locator("button").first, label)
        usual = row.locator(".taken button")
        assert counts[label, usual.text_content()] == max(rows for (t, _), rows in counts.items() if t == label)
        assert check(usual, label, usual.text_content())
    for button in tab.locator(".pairs button").all():
        assert check(button, *button.text_content().split(" → "))
    [((true, found), _)] = counts.most_common(1)
    assert check(cell(true, found), true, found).isdisjoint(check(cell(found, true), found, true))
    assert check(cell(true, None), true) and check(cell(None, found), found=found)
    unkept = next(pair for pair in counts if pair not in {pairs[line] for line in kept})
    assert not check(cell(*unkept), *unkept) and "kept none" in bar.text_content()
    empty = next((t, f) for t in labels for f in labels if t != f and (t, f) not in counts)
    assert not check(cell(*empty), *empty) and "No rows" in bar.text_content()
    right = next(t for t, f in pairs.values() if t == f)
    cell(right, right).click()
    assert not shown_lines(tab) and "Only errors are kept" in bar.text_content()
    assert is_on_screen(tab, bar) and fits_its_width(tab)
    tab.get_by_role("button", name="Clear filter").click()
    assert shown_lines(tab) == kept and bar.is_hidden()


def test_the_keyboard_reaches_the_filters_and_the_matrix_keeps_its_labels(confused, tab):
    tab.goto((confused[0] / "report.html").as_uri())
    labels, bar = StoredRun.open(confused[0]).record.schema["labels"], tab.locator(".filter")
    tab.locator(".pairs button").last.press("Enter")
    assert is_on_screen(tab, bar)
    for key in ("Tab", "Enter", "Tab", "ArrowDown", "ArrowRight", "Enter"):
        tab.keyboard.press(key)
    assert f"True label “{labels[1]}”, predicted as “{labels[0]}”" in bar.text_content()
    tab.keyboard.press("Escape")
    assert bar.is_hidden()
    matrix = tab.locator(".matrix")
    matrix.evaluate("(one) => { one.scrollIntoView({ block: 'center' }); one.scrollTo(9999, 9999); }")
    assert matrix.evaluate("(one) => one.scrollTop > 0 && one.scrollLeft > 0")
    for heads in ("thead th", "tbody th"):
        assert is_on_screen(tab, matrix.locator(heads).last)


def test_a_label_of_several_leads_to_the_rows_that_get_it_wrong(runs, tab):
    cases = StoredRun.open(runs["multi-label"]).scored["cases"]
    tab.goto((runs["multi-label"] / "report.html").as_uri())
    tab.locator("#labels").get_by_role("button", name="x", exact=True).click()
    wanted = {case["line"] for case in cases if case["expected"].endswith("x") != case["found"].endswith("x")}
    assert shown_lines(tab) == wanted != set()


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_each_kind_of_span_has_its_own_look_and_a_suspect_label_is_not_green(runs, confused, tmp_path, tab, scheme):
    kind = StoredRun.open(runs["tagger"]).scored["cases"][0]["spans"][0][2]
    case = {"file": "a", "line": 1, "unit": "row", "texts": ["aa bb cc dd ee ff"], "expected": ""}
    case["spans"] = [[0, 2, kind], [3, 5, kind], [9, 11, kind], [12, 17, kind]]
    case["found_spans"] = [[0, 2, kind], [6, 8, kind], [9, 11, "<other>"], [12, 14, kind]]
    right = case | {"line": 2, "spans": [[0, 2, kind]], "found_spans": [[0, 2, kind], [3, 5, "<other>"]]}
    run = altered(runs["tagger"], cases=[case, right])
    run.details["label_errors"] = [{name: case[name] for name in case if name != "found_spans"} | {"relative_loss": 3}]
    write_page([run], tmp_path / "spans.html")
    tab.emulate_media(color_scheme=scheme)
    tab.goto((tmp_path / "spans.html").as_uri())
    tab.locator("#labels").get_by_role("button", name=kind, exact=True).click()
    assert shown_lines(tab) == {1}
    marks = tab.locator("#errors .case:visible mark")
    assert marks.evaluate_all("(all) => all.map((one) => `${one.firstChild.textContent} ${one.className}`)") == [
        *("aa right", "bb missed", "dd wrong-type", "ee ff wrong-bounds"),
        *("aa right", "cc spurious", "dd wrong-type", "ee wrong-bounds"),
    ]
    shapes = """(all) => all.map((one) => {
        const { borderTopStyle, borderTopColor } = getComputedStyle(one);
        const border = borderTopColor === "rgba(0, 0, 0, 0)" ? "" : borderTopStyle;
        return [one.className, border + getComputedStyle(one.firstChild).textDecorationLine];
    })"""
    key = dict(tab.locator(".key mark").evaluate_all(shapes))
    assert dict(marks.evaluate_all(shapes)) == key
    assert len({*key.values()}) == 5
    green = marks.first.evaluate(STYLE, ["backgroundColor"])
    assert tab.locator("#label-errors mark").first.evaluate(STYLE, ["backgroundColor"]) != green
    run = StoredRun.open(confused[0])
    run.details["label_errors"] = [run.scored["cases"][0] | {"relative_loss": 3}]
    write_page([run], tmp_path / "labels.html")
    tab.goto((tmp_path / "labels.html").as_uri())
    suspect, green, text = (
        tab.locator(part).first.evaluate(STYLE, ["color"])
        for part in ("#label-errors .sides span", "#errors .better", "body")
    )
    assert text == suspect != green


def test_a_comparison_names_its_runs_and_shows_its_verdict(confused, model, device, tmp_path, tab):
    first = shutil.copytree(confused[0], tmp_path / "a" / "run")
    data, test = (confused[0].parents[1] / name for name in ("cards.csv", "cards-test.csv"))
    second = snugfit.train(data, test=test, model=model, device=device, max_steps=1, out=tmp_path / "b" / "run")
    tab.goto(snugfit.report(second, first, out=tmp_path / "both.html").as_uri())
    assert tab.locator(".lead").text_content().startswith("a/run is better than b/run")
    assert is_on_screen(tab, tab.locator("#verdict .better").first)
    assert fits_its_width(tab) and not scrolls_sideways(tab, "#verdict")
    assert tab.locator("#runs h3").all_text_contents() == ["b/run", "a/run"]
    weak, strong = tab.locator("#runs .grid > div").all_text_contents()
    assert "cards.csv, 240 rows" in weak and "cards-test.csv, 1,015 rows" in strong
    assert "not clearly better than the baseline" in weak and "not clearly better" not in strong
    assert str(tmp_path) not in tab.content()
