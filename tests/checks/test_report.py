"""The HTML report in a real Chromium. The tests themselves are in report/report.test.js."""

import json
import os
import subprocess

from onnx import load, save

MARKUP = "</script><img src=x onerror=alert(1)><!--"


def with_markup_in_names(source, path):
    model = load(source)
    for index, node in enumerate(model.graph.node):
        node.name = f"{MARKUP}{3 * index // len(model.graph.node)}#{index}"
        del node.metadata_props[:]
    # An operator that pipefit does not know leaves a size unknown.
    model.graph.node[-1].domain, model.graph.node[-1].op_type = "mine", MARKUP
    model.graph.output[0].type.tensor_type.ClearField("shape")
    model.opset_import.add(domain="mine", version=1)
    del model.graph.value_info[:]
    save(model, path)
    return path


def test_the_page_in_chromium(pipefit, root, inputs, tmp_path):
    folder = root / "tests/checks/report"
    assert (folder / "node_modules").is_dir(), f"run `npm ci` in {folder} first"
    model, *sizes = inputs["onnx"]
    marked = [with_markup_in_names(model, tmp_path / "<b>&amp;.onnx"), *sizes, "--layer-regex", "^(.*)#"]
    setup = {"program": pipefit.path, "folder": tmp_path, "inputs": inputs, "marked": marked, "markup": MARKUP}
    environment = {**os.environ, "REPORT_SETUP": json.dumps(setup, default=str)}
    command = ["node", "--test", "report.test.js"]
    process = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stdout + process.stderr
