import pytest

from audiotrain.utils import console


@pytest.mark.parametrize(("seconds", "said"), [(0.26, "0.3 s"), (99, "99 s"), (150, "2.5 min"), (9000, "2.5 h")])
def test_a_length_of_time_is_given_in_the_unit_that_suits_it(seconds, said):
    assert console.format_duration(seconds) == said


def test_progress_in_a_log_is_a_line_now_and_then(monkeypatch, capsys):
    with console.progress("Working", total=8, done=2) as advance:
        advance(1)
        assert capsys.readouterr().err == ""
        monkeypatch.setattr(console, "SECONDS_BETWEEN_LINES", 0)
        advance(1, "loss 3")
    assert capsys.readouterr().err.startswith("Working  50%  loss 3  ")


def test_progress_on_a_terminal_is_a_bar(monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    with console.progress("Working", total=4) as advance:
        advance(3, "[loss]")
    assert "75%  [loss]" in capsys.readouterr().err


def test_muting_lasts_only_for_its_block(capsys):
    with console.muted():
        console.info("hidden")
        console.warn("hidden")
    console.info("shown")
    assert tuple(capsys.readouterr()) == ("shown\n", "")
