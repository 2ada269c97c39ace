"""Features that meet, each under a cancel, a fork and gevent. `combinations` has the stories."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from ..observe import PATIENCE
from .combinations import STORIES

each_story = pytest.mark.parametrize("story", STORIES)


def in_new_process(code):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", code]
    root = Path(__file__).parents[2]
    return subprocess.check_output(command, cwd=root, text=True, timeout=6 * PATIENCE)


@each_story
def test_it_ends_whole_or_at_its_cancel(story):
    with STORIES[story]() as scene:
        scene.ends_whole()
        scene.is_cancelled()
        scene.ends_whole()


@each_story
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_forked_in_mid_answer_has_its_own_and_spoils_nothing(story):
    code = f"from {__package__}.combinations import forked\nforked({story!r})"
    assert in_new_process(code) == "child\nparent\n"


@each_story
def test_under_gevent(story):
    pytest.importorskip("gevent")
    code = "from gevent import monkey; monkey.patch_all()\n"
    code += f"from {__package__}.combinations import at_once\nat_once({story!r})"
    assert in_new_process(code) == "done\n"
