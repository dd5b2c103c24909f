import json
import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces the cap on memory.")
def test_inputs_past_the_limits_are_refused_under_a_cap_on_memory():
    script = Path(__file__).with_name("past_the_limits.py")
    outcomes = json.loads(subprocess.check_output([sys.executable, script], timeout=300))
    refusal = re.compile(r"ValueError: .*(past the limit|raise the limit)")
    assert len(outcomes) > 20
    assert {name: text for name, text in outcomes.items() if not refusal.match(text)} == {}
