import re
import subprocess
import sys

import pytest
from paths import ROOT

EXAMPLES = ROOT / "examples"


@pytest.mark.manual
def test_flax_nnx_trains_as_under_jit():
    process = subprocess.run(
        [sys.executable, EXAMPLES / "flax_nnx.py"], capture_output=True, text=True, check=False
    )
    assert process.returncode == 0, process.stderr
    assert int(re.search(r"with (\d+) collectives", process.stdout)[1]) > 0
    assert process.stdout.endswith("The losses match.\n")
