from pathlib import Path


def test_examples_are_written_again_but_never_over_a_file_of_the_users(cli):
    code, out, _ = cli("examples", "--out", "data")
    assert code == 0
    assert sorted(out.split()) == sorted(map(str, Path("data").iterdir()))
    assert Path("data/support.csv").read_text().startswith("text,label")
    assert cli("examples", "--out", "data")[0] == 0

    Path("reviews.csv").write_text("mine")
    code, _, err = cli("examples")
    assert (code, Path("reviews.csv").read_text()) == (2, "mine")
    assert "reviews.csv exists" in err
    assert not Path("chats.jsonl").exists()
    assert "Cannot write" in cli("examples", "--out", "reviews.csv")[2]


def test_the_offsets_of_answers_are_not_called_unused(cli):
    cli("examples")
    code, out, _ = cli("check", "questions.jsonl")
    assert code == 0
    assert "extractive-qa" in out
    assert "unused" not in out
