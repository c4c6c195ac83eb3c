"""Types the commands of docs/tutorial.md, and compares what they print with what the page shows."""

import os
import re
import runpy
import shlex
import signal
import sys
import textwrap

import pytest
import torch
import transformers
from daemons import ROOT, Daemon, output_of
from forked import CONTEXT
from manual import blocks

SCRIPT = ROOT / "examples/tutorial.py"
RESULT = r"(?<=loss )\d+\.\d+|(?<=hash is )\w+"
# Job ids, measurements with their units, and counts of parameters.
INCIDENTAL = r"\b[0-9a-f]{16}\b|\d+\.\d+( [KMG]iB| [mµ]?s)?|\d{3,}( [KMG]iB| [mµ]?s)?"


def commands_and_outputs():
    session = "".join(blocks("tutorial", "console"))
    return re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", session, re.M)


def script_process(arguments, folder, address):
    os.chdir(folder)
    # The page's runs agree bit for bit, which a GPU's kernels do not promise.
    os.environ.update(OFFLOADD_ADDRESS=address, CUDA_VISIBLE_DEVICES="")
    torch.set_num_threads(1)
    with open("printed", "w") as printed:
        os.dup2(printed.fileno(), 1)
        os.dup2(printed.fileno(), 2)
    sys.argv = [str(SCRIPT), *arguments]
    runpy.run_path(str(SCRIPT), run_name="__main__")


def run_script(arguments, folder, address):
    """Returns the lines of the script and of offloadd, and what a shell would add."""
    process = CONTEXT.Process(target=script_process, args=(arguments, folder, address), daemon=True)
    process.start()
    process.join()
    printed = (folder / "printed").read_text()
    assert process.exitcode in (0, -signal.SIGKILL), printed
    ours = re.findall(r"^(?:offloadd|step|the weights).*\n", printed, re.M)
    return "".join(ours) + ("Killed\n" if process.exitcode else "")


def run_command(command, folder, daemon, flags):
    match shlex.split(command):
        case ["python", "examples/tutorial.py", *arguments]:
            return run_script([*arguments, *flags], folder, daemon.address)
        case ["offloadctl", *arguments]:
            result = daemon.ctl(*arguments)
            return result.stdout + result.stderr
        case words:
            return output_of(*words, cwd=folder)


def outline(text, folder):
    """What is the same for every model and machine. Jobs may be listed in any order."""
    text = re.sub(INCIDENTAL, "*", text.replace(str(folder), "…"))
    return sorted(line.split() for line in text.splitlines())


def follow_the_page(folder, *flags):
    """Returns, for each loss and hash on the page, the one that was really printed."""
    results = {}
    with Daemon() as daemon:
        for command, shown in commands_and_outputs():
            printed = run_command(command, folder, daemon, flags)
            print(f"$ {command}\n{printed}", end="")
            assert outline(printed, folder) == outline(shown, folder), command
            pairs = zip(re.findall(RESULT, shown), re.findall(RESULT, printed), strict=True)
            for on_the_page, real in pairs:
                assert results.setdefault(on_the_page, real) == real, command
    assert len(results) == 9  # The losses of eight steps, and one hash that all runs share.
    return results


def test_the_code_on_the_page_is_the_scripts():
    source = SCRIPT.read_text()
    imports, settings = blocks("tutorial")
    assert imports in source
    assert textwrap.indent(settings, "    ") in source


def test_a_tiny_model_resumes_as_the_page_shows(tmp_path):
    config = transformers.GPT2Config(vocab_size=384, n_positions=64, n_embd=32, n_layer=1, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "tiny")
    transformers.ByT5Tokenizer().save_pretrained(tmp_path / "tiny")
    follow_the_page(tmp_path, "--model=tiny")
    transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "runs/third/checkpoint-8")


@pytest.mark.long
@pytest.mark.timeout(1200)
def test_distilgpt2_has_the_losses_on_the_page(tmp_path):
    """It downloads the model. Another CPU or torch may draw other masks for dropout."""
    for on_the_page, real in follow_the_page(tmp_path).items():
        if "." in on_the_page:
            assert float(real) == pytest.approx(float(on_the_page), abs=0.25)
