"""Placement workloads against their published optima, and cuts between operations against cuts between layers."""

import json
from collections import defaultdict

import pytest

GRAPHS = ["layer-bert24", "layer-gnmt", "layer-inceptionv3", "layer-resnet50", "operator-resnet50"]
GRAPHS += [f"operator-bert_l-{blocks}" for blocks in (3, 6, 12)]


def largest_load(workload, stages):
    """Checks that the stages are a legal split, and costs them from the file alone."""
    nodes = {node["id"]: node for node in workload["nodes"]}
    assert sorted(node for stage in stages for node in stage["nodes"]) == sorted(nodes)
    devices = [stage["device"] for stage in stages]
    assert devices.count("cpu") <= workload["maxCPUs"]
    assert devices.count("accelerator") <= workload["maxFPGAs"]
    stage_of = {node: index for index, stage in enumerate(stages) for node in stage["nodes"]}
    stages_of_class = defaultdict(set)
    for node in nodes.values():
        stages_of_class[node.get("colorClass", ("alone", node["id"]))].add(stage_of[node["id"]])
    assert all(len(each) == 1 for each in stages_of_class.values())

    paid = [{} for _ in stages]
    for edge in workload["edges"]:
        source, destination = stage_of[edge["sourceId"]], stage_of[edge["destId"]]
        assert nodes[edge["destId"]]["isBackwardNode"] or source <= destination
        if source != destination:
            paid[source][edge["sourceId"]] = paid[destination][edge["sourceId"]] = edge["cost"]
    loads = []
    for stage, transfers in zip(stages, paid, strict=True):
        own = [nodes[node] for node in stage["nodes"]]
        if stage["device"] == "cpu":
            loads.append(sum(node["cpuLatency"] for node in own))
            continue
        assert all(node["supportedOnFpga"] for node in own)
        assert sum(node["size"] for node in own) <= workload["maxSizePerFPGA"]
        loads.append(sum(node["fpgaLatency"] for node in own) + sum(transfers.values()))
    assert [stage["time"] for stage in stages] == pytest.approx(loads)
    return max(loads)


def load_workload(corpus, name):
    path = corpus / "placement" / f"{name}.json"
    optimum = json.loads((corpus / "placement/optima.json").read_text())[name]["max_load"]
    return path, json.loads(path.read_text()), optimum


@pytest.mark.parametrize("name", [f"{graph}_{kind}" for graph in GRAPHS for kind in ("inference", "training")])
def test_the_split_is_legal_and_reaches_the_authors_optimum(pipefit, corpus, name):
    path, workload, optimum = load_workload(corpus, name)
    plan = pipefit.json("plan", path, "--objective", "time")
    assert plan["fits"] and plan["optimal"]
    assert largest_load(workload, plan["stages"]) == pytest.approx(optimum, rel=1e-9)
    assert plan["bottleneck"] == pytest.approx(optimum, rel=1e-9)


def test_a_stopped_search_brackets_the_optimum(pipefit, corpus):
    path, workload, optimum = load_workload(corpus, "layer-inceptionv3_training")
    plan = pipefit.json("plan", path, "--objective", "time", "--time-limit", "0.0001")
    assert not plan["optimal"]
    assert 0.9 * optimum < plan["lower_bound"] <= optimum
    assert largest_load(workload, plan["stages"]) >= optimum * (1 - 1e-9)


def test_a_tight_memory_limit_is_obeyed(pipefit, corpus, tmp_path):
    _, workload, optimum = load_workload(corpus, "layer-resnet50_inference")
    workload["maxSizePerFPGA"] = sum(node["size"] for node in workload["nodes"]) / 5.5
    (tmp_path / "tight.json").write_text(json.dumps(workload))
    plan = pipefit.json("plan", tmp_path / "tight.json", "--objective", "time")
    assert plan["optimal"]
    assert largest_load(workload, plan["stages"]) > optimum


@pytest.mark.parametrize("objective", ["memory", "time"])
@pytest.mark.parametrize(
    "model",
    [
        ["onnx/bert-large/model.onnx", "--dim", "batch=1", "--dim", "sequence=128"],
        ["xla/transformer/dump"],
    ],
)
def test_cuts_inside_layers_beat_cuts_between_them(pipefit, corpus, model, objective):
    command = ["plan", corpus / model[0], *model[1:], "--devices", 5, "--device", "a100", "--objective", objective]
    by_layer = pipefit.json(*command)
    by_operation = pipefit.json(*command, "--granularity", "op", "--time-limit", 1)
    assert len(by_operation["stages"]) == 5
    assert by_operation["bottleneck"] < by_layer["bottleneck"]
    assert by_operation["optimal"] or 0 < by_operation["lower_bound"] <= by_operation["bottleneck"]
