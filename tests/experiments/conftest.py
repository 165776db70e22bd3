import pytest

from keras_ssm_cli import main


@pytest.fixture
def command(tmp_path, capsys):
    def run(words, status=0):
        assert main([*words.split(), "--out", str(tmp_path)]) == status
        return capsys.readouterr()

    return run
