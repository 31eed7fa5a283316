import json
import subprocess
import sys

import pytest

BOX, ELSEWHERE = [0, 0, 10, 10], [20, 20, 30, 30]


@pytest.fixture
def compare(repo, tmp_path):
    """Four images with one phrase each. A run gets the first so many right, and ranks those first."""

    def write(path, lines):
        path.parent.mkdir(exist_ok=True)
        path.write_text("".join(json.dumps(line) + "\n" for line in lines))

    truth = {"width": 40, "height": 40, "text": "a cat", "phrases": [{"text": "a cat", "boxes": [BOX]}]}
    write(tmp_path / "truth.jsonl", [{"id": str(n), "image": f"{n}.png", **truth} for n in range(4)])
    for row, runs in {"first": (1, 2), "second": (4, 4), "same": (4,)}.items():
        for seed, right in enumerate(runs):
            found = [
                {"box": BOX if n < right else ELSEWHERE, "score": 0.9 - n / 10, "spans": [[0, 5]]} for n in range(4)
            ]
            write(tmp_path / row / f"{seed}.jsonl", [{"id": str(n), "predictions": [found[n]]} for n in range(4)])
    command = [sys.executable, repo / "tools/compare_seeds.py", "truth.jsonl"]
    return lambda *arguments: subprocess.run([*command, *arguments], cwd=tmp_path, capture_output=True, text=True)


def test_each_row_has_its_runs_their_mean_and_its_gain_over_the_row_before(compare):
    first, second, same = compare("first", "second", "same", "--scores", "any_box/R@1").stdout.splitlines()
    assert first == "first: any_box/R@1 37.5 (25.0, 50.0)"
    assert second.startswith("second: any_box/R@1 100.0 (100.0, 100.0), +62.5 (")
    assert "to +100.0), over runs" in second  # one draw in 16 holds only the two images that both first runs miss
    assert same == "same: any_box/R@1 100.0 (100.0), +0.0 (+0.0 to +0.0)"


def test_the_interval_over_runs_is_welchs(compare):
    """(25, 50) against (100, 100): a standard error of 12.5 with one degree of freedom, for which t is 12.706."""
    result = compare("first", "second", "second", "--scores", "any_box/R@1")
    _, second, again = result.stdout.splitlines()
    assert second.endswith(f"over runs {62.5 - 12.706 * 12.5:+.1f} to {62.5 + 12.706 * 12.5:+.1f}")
    assert again.endswith("over runs +0.0 to +0.0")
    assert result.stderr == ""


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["third"], "third: there is no .jsonl file"), (["first", "--scores", "AP"], "0.jsonl: there is no score AP;")],
)
def test_an_empty_row_and_an_unknown_score_are_named(compare, arguments, message):
    result = compare(*arguments)
    assert result.returncode == 2 and message in result.stderr
