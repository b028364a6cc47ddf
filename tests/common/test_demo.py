import re

import pytest

from examples import demo
from tests.support.processes import run_python


@pytest.mark.slow
@pytest.mark.parametrize("path", ["portable", pytest.param("triton", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("same_key", [True, False])
@pytest.mark.long
def test_the_losses_agree_only_with_the_same_key(path, same_key):
    hidden = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"} if path == "portable" else {}
    arguments = ["--steps", "50"] if same_key else ["--steps", "10", "--torch-key", "1"]
    output = run_python("-m", "examples.demo", *arguments, **hidden)
    assert output.count(f"{path} path") == 2
    losses = [float(loss) for loss in re.findall(r"^ +\d+/\d+ +(\S+)", output, re.MULTILINE)]
    assert losses[-1] < 0.7 * losses[0]
    assert (float(re.search(r"at most (\S+)", output)[1]) <= 1e-3) == same_key


@pytest.mark.parametrize(("content", "message"), [(None, "cannot read"), (b"short", "has 5 bytes")])
def test_bad_text(content, message, tmp_path, monkeypatch, capsys):
    if content:
        (tmp_path / "text").write_bytes(content)
    monkeypatch.setattr("sys.argv", ["demo", "--text", str(tmp_path / "text")])
    with pytest.raises(SystemExit):
        demo.main()
    assert message in capsys.readouterr().err
