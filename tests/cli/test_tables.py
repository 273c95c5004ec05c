from snugfit.cli.tables import score_table


def table(labels):
    scores = {"macro_f1": 0.5} | {f"f1/label {i}": 1 - i / labels for i in range(labels)}
    return score_table({"test": scores}).splitlines()


def test_a_hundred_labels_each_have_a_line():
    assert [line.split()[1] for line in table(100)[2:]] == [str(i) for i in range(100)]


def test_of_more_labels_the_worst_are_shown_and_the_rest_are_counted():
    _, overall, *labels, notice = table(5000)
    assert overall.split() == ["macro_f1", "0.5000"]
    assert [line.split()[1] for line in labels] == [str(i) for i in range(4999, 4979, -1)]
    assert notice.startswith("Showing the 20 worst of 5,000 per-label scores.")
