import json
import subprocess
import sys

import pytest

from tests.tiny import write_llama

REQUEST = {"state": "The parcel is late.", "questions": {"late": {"type": "noul", "instructions": "Is it late?"}}}


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_answers_outside_the_checkout(source, tmp_path, request):
    def run(*command, **options):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True, **options).stdout

    package = f"git+{request.config.rootpath.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", request.config.rootpath)
        (package,) = tmp_path.glob("omnijax-*.whl")
    run(sys.executable, "-m", "venv", "--without-pip", "environment")
    programs = tmp_path / "environment" / "bin"
    run(sys.executable, "-m", "pip", "--python", programs / "python", "install", "--no-compile", package)

    printed = run(
        programs / "omnijax", "decide", "-", "--model", write_llama(tmp_path / "m"), input=json.dumps(REQUEST)
    )

    assert 0 < json.loads(printed)["answers"]["late"]["noul"] < 1
    assert list(tmp_path.glob("environment/lib/*/site-packages/serving/playground/*.html"))
