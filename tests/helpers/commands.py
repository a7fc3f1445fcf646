"""The `farspan` command in this process."""

from click.testing import CliRunner

from farspan.cli import main
from farspan.data.tokenizer import Tokenizer

BYTES = Tokenizer.train([], 257)


def command(*arguments, code=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result
