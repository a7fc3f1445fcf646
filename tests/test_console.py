"""What reaches the terminal."""

import io
import os
import subprocess
import sys
from importlib.metadata import version

import pytest
from commands import command

from farspan import console

ESCAPES = "a\x1b]0;title\x07\x9b2J\rb"
SPELT_OUT = r"a\x1b]0;title\x07\x9b2J\rb"


def test_the_version():
    assert command("--version").stdout == f"farspan {version('farspan')}\n"


def test_names_reach_the_terminal_as_text(capsys):
    console.say(ESCAPES), console.warn(ESCAPES), console.show(ESCAPES)
    console.table([ESCAPES], [[ESCAPES]], title=ESCAPES)
    bar = console.progress()
    bar.add_task(ESCAPES)
    console.stdout.print(bar.get_renderable())
    assert "".join(capsys.readouterr()).count(SPELT_OUT) == 7


def test_a_name_in_an_error_is_text():
    shown = command("plan", ESCAPES, code=1).stderr
    assert SPELT_OUT in shown and "\x07" not in shown


@pytest.mark.parametrize(("terminal", "expected"), [(True, SPELT_OUT), (False, ESCAPES)])
def test_generated_text_is_exact_except_on_a_terminal(monkeypatch, terminal, expected):
    stream = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stdout", stream)
    console.write(ESCAPES)
    assert stream.buffer.getvalue().decode() == expected


def test_work_goes_on_when_its_reader_has_gone(tmp_path):
    script = "from farspan import console; console.say('a'); print('b'); console.show('c'); open('done', 'w').close()"
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([sys.executable, "-c", script], stdout=writer, stderr=writer, cwd=tmp_path)
    os.close(writer)
    assert done.returncode == 0 and (tmp_path / "done").exists()
