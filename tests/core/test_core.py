"""The core's GoogleTests, built without sanitizers. `make sanitize` runs them with."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_googletests(monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    for program in ("c++", "cmake", "ninja"):
        if not shutil.which(program):
            pytest.skip(f"the core's own tests need {program}")
    probe = ["c++", "-std=c++17", "-E", "-include", "gtest/gtest.h", "-x", "c++", os.devnull]
    if subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("the core's own tests need GoogleTest (libgtest-dev)")
    subprocess.run([Path(__file__).with_name("run.sh"), "plain"], check=True)
