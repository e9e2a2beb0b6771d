"""Check that the manual's code blocks run, and that every public class has a docstring example."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import streamsvm
import streamsvm.sklearn
from tests.cases import mark_long

ROOT = Path(__file__).resolve().parents[2]
CODE_BLOCK_PATTERN = re.compile(r"^```(python|sh)\n(.*?)^```", re.DOTALL | re.MULTILINE)
SHELL_SETUP = f"""set -euo pipefail
python() {{ command {shlex.quote(sys.executable)} "$@"; }}
streamsvm() {{ python -m streamsvm "$@"; }}
"""


def build_script(markdown, include_shell):
    """Join the code blocks of `markdown`, in order, into one Python script.

    Blocks fenced as `sh` are included only if `include_shell` is true. Blocks fenced as `console` never are.
    """
    statements = []
    for language, code in CODE_BLOCK_PATTERN.findall(markdown):
        if language == "python":
            statements.append(code)
        elif include_shell:
            command = ["bash", "-c", SHELL_SETUP + code]
            statements.append(f"__import__('subprocess').run({command!r}, check=True)")
    return "\n".join(statements)


def run_script(script, directory):
    """Run `script` in a new Python process, with `directory` as its working directory."""
    (directory / "page.py").write_text(script, encoding="utf-8")
    return subprocess.run([sys.executable, "page.py"], cwd=directory, capture_output=True, text=True)


GUIDES = sorted(ROOT.glob("docs/guides/*.md"))
SCRIPTS_BY_PAGE = {
    f"guides/{page.name}" if page in GUIDES else page.name: script
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *GUIDES]
    if (script := build_script(page.read_text(encoding="utf-8"), include_shell=page in GUIDES))
}


# A new interpreter takes seconds to import the package, so by default only these pages get one: the README,
# which is a user's first program, and a page whose worker processes import `__main__`.
SUBPROCESS_PAGES = ["README.md", "many-models.md"]


@pytest.mark.parametrize("page", [page for page in SCRIPTS_BY_PAGE if page not in SUBPROCESS_PAGES])
def test_page_code_blocks_run_in_process(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("page.py").write_text(SCRIPTS_BY_PAGE[page], encoding="utf-8")
    runpy.run_path("page.py", run_name="__main__")


@pytest.mark.parametrize(
    "page", [page if page in SUBPROCESS_PAGES else mark_long(page) for page in SCRIPTS_BY_PAGE]
)
def test_page_code_blocks_run_in_subprocess(page, tmp_path):
    result = run_script(SCRIPTS_BY_PAGE[page], tmp_path)
    assert result.returncode == 0, result.stderr


def test_python_and_shell_blocks_run_in_order(tmp_path):
    markdown = (
        "```python\nname = 'help.txt'\n```\n"
        "```sh\nstreamsvm --help > help.txt\n```\n"
        "```python\nassert 'consume' in open(name).read()\n```\n"
    )
    assert run_script(build_script(markdown, include_shell=True), tmp_path).returncode == 0


def test_failing_shell_command_fails_the_script(tmp_path):
    markdown = "```sh\nstreamsvm unknown-command | cat\ntrue\n```\n"
    assert run_script(build_script(markdown, include_shell=True), tmp_path).returncode != 0


@pytest.mark.parametrize("module", [streamsvm, streamsvm.sklearn])
def test_each_public_class_has_an_example(module):
    classes = [value for name in module.__all__ if isinstance(value := getattr(module, name), type)]
    assert len(classes) >= 6
    assert [cls.__name__ for cls in classes if ">>>" not in cls.__doc__] == []
