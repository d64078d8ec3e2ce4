"""Each operation under each of PyTorch's compilers, tracers and exporters, and under vmap.

A new operation joins these tests by adding its model to `support/operations.py`.
"""

import io
import pickle

import programs
import pytest
import torch
from cases import thorough
from graph_cases import outcomes
from operations import MODELS

from numba_gelu_sum import decompositions

pytestmark = pytest.mark.usefixtures("fresh_compiler")
ON_TENSORS = [name for name in MODELS if name != "grouped"]  # for tools that take no dataclass


def assert_same_parameters(program, model):
    """`assert_right` checks the gradients of only those parameters that the two share."""
    assert {*map(id, program.parameters())} == {*map(id, model.parameters())}


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *((name, "aot_eager") for name in MODELS),
        ("mean", "inductor"),
        *(thorough(name, "inductor") for name in MODELS if name != "mean"),
    ],
)
def test_one_compiled_graph_serves_all_sizes(device, name, backend):
    model = MODELS[name]().to(device)
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    assert_same_parameters(compiled, model)
    for size in (1, 4, 2):
        with torch.compiler.set_stance("fail_on_recompile" if size > 1 else "default"):
            model.assert_right(compiled, given := model.inputs(size, device))
    if model.fault:
        argument, position, value, words = model.fault
        given[argument][position] = value
        with pytest.raises(ValueError, match=words):
            compiled(*given.values())


@pytest.mark.thorough
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.parametrize("name", ["mean", "weighted mean"])
def test_compiling_for_fixed_sizes(device, name, mode):
    model = MODELS[name]()
    compiled = torch.compile(model, fullgraph=True, mode=mode)
    for size in (1, 1, 1, 2):  # A CUDA graph is replayed from the third call.
        model.assert_right(compiled, model.inputs(size, device))


@pytest.mark.parametrize(
    ("name", "strict"),
    [*((name, False) for name in MODELS), ("mean", True), ("weighted mean", True)],
)
def test_an_exported_program_is_saved_trains_takes_other_sizes_and_is_lowered(device, name, strict):
    model, stored = MODELS[name]().to(device), io.BytesIO()
    model(*(example := model.arguments(model.inputs(1, device))))  # A plan must not hide the call.
    torch.export.save(program := programs.export(model, example, model.open_axes, strict), stored)
    assert_same_parameters(program.module(), model)
    given = model.inputs(2, device)
    for each in (program, torch.export.load(io.BytesIO(stored.getvalue()))):
        model.assert_right(each.module(), given)

    lowered, other = program.run_decompositions(decompositions()), model.arguments(given)
    assert "numba_gelu_sum" in str(program.graph) and "numba_gelu_sum" not in str(lowered.graph)
    torch.testing.assert_close(lowered.module()(*other), model(*other), equal_nan=True)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["plain indices", "grouped inside", "grouped"])
def test_aot_inductor_takes_our_operators(device, name, tmp_path):
    model = MODELS[name]()
    example = model.arguments(model.inputs(1, device))
    path = torch._inductor.aoti_compile_and_package(
        torch.export.export(model, example), package_path=str(tmp_path / "program.pt2")
    )
    assert torch.equal(torch._inductor.aoti_load_package(path)(*example), model(*example))


@pytest.mark.parametrize("maker", [programs.onnx, programs.onnx_by_tracing])
@pytest.mark.parametrize("name", ON_TENSORS)
def test_onnx_runtime_gives_the_same_at_other_sizes(name, maker):
    model = MODELS[name]()
    example, other = ((*model.inputs(size, "cpu").values(),) for size in (1, 2))
    (result,) = programs.make(maker, model, example, model.open_axes)(*other)
    torch.testing.assert_close(result, model(*other), equal_nan=True)


@pytest.mark.parametrize("name", MODELS)
def test_fx_records_whole_calls_and_names_no_private_module(device, name):
    model = MODELS[name]().to(device)
    traced = torch.fx.symbolic_trace(model)
    targets = [node.target for node in traced.graph.nodes if node.op == "call_function"]
    modules = [target.__module__ for target in targets if "gelu_sum" in target.__module__]
    calls = {"grouped inside": 3, "rescaling": 3}.get(name, 1)
    assert modules == ["numba_gelu_sum"] * calls
    assert_same_parameters(traced, model)
    stored = pickle.dumps(traced)
    assert b"from _numba_gelu_sum" not in stored
    for each in (traced, pickle.loads(stored)):
        model.assert_right(each, model.inputs(2, device))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="needs TorchScript")
@pytest.mark.parametrize("name", ON_TENSORS)
def test_a_torchscript_trace_is_saved_and_takes_other_sizes(device, name):
    model = MODELS[name]().to(device)
    traced = programs.traced(model, (*model.inputs(1, device).values(),), None)
    model.assert_right(traced, model.inputs(2, device))


@pytest.mark.parametrize(("mode", "size"), [("real", 1), ("symbolic", 2)])
@pytest.mark.parametrize("name", ON_TENSORS)
def test_make_fx_records_the_call_and_no_constant(device, name, mode, size):
    model = MODELS[name]().to(device)
    model(*(example := model.inputs(1, device).values()))
    traced = programs.by_make_fx(model, example, None, mode)
    model.assert_right(traced, model.inputs(size, device))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize(
    ("name", "varying"),
    [(name, each) for name in MODELS for each in MODELS[name]().vmapped],
    ids=str,
)
def test_vmap_gives_what_a_loop_gives(device, name, varying):
    """A batch of x lies on its axis 1, and that of any other argument on axis 0."""
    model = MODELS[name]().to(device)
    given, other = (model.inputs(1, device) for _ in range(2))
    samples, axes = [given, given | {n: other[n] for n in varying}], {n: 0 for n in varying}
    axes |= {"x": 1} if "x" in varying else {}
    batch = given | {n: torch.stack([one[n] for one in samples], axes[n]) for n in varying}
    mapped = torch.vmap(model, tuple(map(axes.get, given)))
    found, grad_output = outcomes(lambda given: mapped(*given.values()), batch)
    each = [
        outcomes(lambda given: model(**given), sample, grad_output=grad_output[k])[0]
        for k, sample in enumerate(samples)
    ]
    for n, got in found.items():
        wanted = torch.stack([one[n] for one in each], axes.get(n, 0))
        wanted = wanted if n in (*varying, "result") else wanted.sum(0)
        torch.testing.assert_close(got, wanted, equal_nan=True)
