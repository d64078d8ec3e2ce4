"""Fused models under PyTorch's compilers and exporters, and those of timm and transformers."""

import io

import pytest
import torch
from cases import thorough
from grn_models import FORMS, IMAGE, Block, C
from grn_sites import assert_same_step, fused_calls, pair
from torch import nn
from torch.utils.checkpoint import checkpoint

from numba_gelu_sum import fuse_grn, unfuse_grn

pytestmark = pytest.mark.usefixtures("fresh_compiler")
DEPTHS, WIDTHS = [1, 2, 1, 1], [4, 8, 8, 16]


def from_transformers(**options):
    library = pytest.importorskip("transformers", reason="needs transformers")
    config = library.ConvNextV2Config(depths=DEPTHS, hidden_sizes=WIDTHS, **options)
    return library.ConvNextV2Model(config)


def from_timm(name="convnextv2_tiny", **options):
    sizes = {"depths": DEPTHS, "dims": WIDTHS} if "convnext" in name else {}
    return pytest.importorskip("timm", reason="needs timm").create_model(name, **sizes, **options)


MODELS = {
    "transformers": from_transformers,
    "transformers tanh": lambda: from_transformers(hidden_act="gelu_new"),
    "timm": from_timm,
    "timm channels first": lambda: from_timm(conv_mlp=True, act_layer="gelu_tanh"),
}


def owners(model):
    return [name for name, module in model.named_modules() if hasattr(module, "grn")]


def trained_pair(model):
    for name, parameter in model.named_parameters():
        if ".grn." in name:
            nn.init.normal_(parameter)
    return pair(model.double(), owners(model))


@pytest.mark.parametrize("name", [*[*MODELS][::2], *map(thorough, [*MODELS][1::2])])
def test_a_short_training_run_stays_the_same(device, name):
    models = trained_pair(MODELS[name]().to(device))
    images = torch.randn(2, 3, 64, 64, device=device).double()
    optimisers = [torch.optim.SGD(model.parameters(), 0.05) for model in models]
    with fused_calls() as calls:
        for _ in range(3):
            for model, optimiser in zip(models, optimisers, strict=True):
                optimiser.zero_grad()
                getattr(y := model(images), "last_hidden_state", y).sin().mean().backward()
                optimiser.step()
        assert_same_step(*models, images)
    assert calls.call_count == 4 * 5
    models[1].load_state_dict(models[0].state_dict())
    models[0].load_state_dict(models[1].state_dict())


def test_timms_csatv2(device):
    fused, plain = trained_pair(from_timm("csatv2").to(device).eval())
    images = torch.randn(1, 3, 256, 256, device=device)
    with fused_calls() as calls, torch.no_grad():
        torch.testing.assert_close(
            fused.float()(images), plain.float()(images), rtol=0.01, atol=0.01
        )
    assert calls.call_count == len(owners(plain)) == 14


def test_transformers_own_initialiser_reaches_the_grn():
    with torch.device("meta"):
        model = from_transformers()
        assert fuse_grn(model) == owners(model)
    grns = [p for n, p in model.to_empty(device="cpu").named_parameters() if ".grn." in n]
    for parameter in grns:
        nn.init.ones_(parameter)
    model.init_weights()
    assert len(grns) == 10 and not any(parameter.any() for parameter in grns)


@pytest.mark.parametrize("is_first", [True, False], ids=["fused first", "peft first"])
def test_lora(is_first):
    peft = pytest.importorskip("peft", reason="needs peft")
    models = [*trained_pair(from_transformers())]
    unfuse_grn(nn.Identity() if is_first else models[0])
    for k, model in enumerate(models):
        torch.manual_seed(0)
        options = {"target_modules": ["pwconv1", "pwconv2"], "modules_to_save": ["grn"]}
        models[k] = peft.get_peft_model(model, peft.LoraConfig(**options, init_lora_weights=False))
    if not is_first:
        with pytest.warns(UserWarning, match="layers.0.grn: it wraps .* fuse before peft"):
            assert fuse_grn(models[0]) == []
    assert_same_step(*models, torch.randn(1, 3, 32, 32).double())


@pytest.mark.parametrize("backend", ["aot_eager", thorough("inductor")])
@pytest.mark.parametrize(
    "form",
    ["in a parent's forward", thorough("no bias"), thorough("last by argument"), "checkpointed"],
)
def test_a_compiled_model_stays_fused(device, form, backend):
    def note_graph(graph, inputs):
        graphs.append(graph.print_readable(False))
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    graphs, (fused, plain) = [], pair(FORMS[form][0]().to(device).double())
    compiled = torch.compile(fused, backend=note_graph, fullgraph=True, dynamic=True)
    for shape, stance in (((2, 3, 5, C), "default"), ((4, 7, 8, C), "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            assert_same_step(compiled, plain, torch.randn(shape, device=device).double())
    assert "gelu_rescale_step" in graphs[-1]


def test_compiled_code_sees_hooks_changes_and_a_gelu_on_its_own():
    (fused, plain), x, seen = pair(Block().double()), torch.randn(IMAGE).double(), []
    options = {"backend": "eager", "fullgraph": True}
    assert torch.equal(torch.compile(lambda x: fused.act(x), **options)(x), plain.act(x))
    (compiled := torch.compile(fused, **options))(x)
    fused.norm.eps = plain.norm.eps = 0.5
    assert_same_step(compiled, plain, x)
    fused, plain = pair(plain)
    for model in (fused, plain):
        model.norm.register_forward_pre_hook(lambda _, x: seen.append(x))
    torch.compiler.reset()
    assert_same_step(torch.compile(fused, **options), plain, x)
    torch.testing.assert_close(*seen)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_stays_fused(device, strict):
    fused, plain = pair(
        nn.Sequential(Block(), *FORMS["in a Sequential"][0]()).to(device), ["", "0"]
    )
    x, stored, any_size = torch.randn(IMAGE, device=device), io.BytesIO(), torch.export.Dim.DYNAMIC
    program = torch.export.export(
        fused, (x,), dynamic_shapes=[[any_size] * 3 + [None]], strict=strict
    )
    assert "gelu_rescale_step" in str(program.graph) and "aten.gelu" not in str(program.graph)
    torch.export.save(program, stored)
    loaded, x = torch.export.load(io.BytesIO(stored.getvalue())), torch.randn(3, 4, 7, C).to(device)
    for model in (loaded.module(), torch.export.unflatten(program)):
        torch.testing.assert_close(model(x), plain(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx_gets_the_unfused_graph(dynamo, tmp_path):
    pytest.importorskip("onnxscript", reason="needs PyTorch's ONNX exporter")
    onnx, graphs = pytest.importorskip("onnx", reason="needs ONNX"), []
    for model in pair(Block().eval()):
        torch.onnx.export(model, (torch.randn(IMAGE),), tmp_path / "m.onnx", dynamo=dynamo)
        graphs.append([node.op_type for node in onnx.load(tmp_path / "m.onnx").graph.node])
    assert graphs[0] == graphs[1]


def test_an_fx_graph_has_the_modules_own_nodes():
    (fused, plain), x = pair(Block()), torch.randn(IMAGE)
    traced = torch.fx.symbolic_trace(fused)
    assert traced.code == torch.fx.symbolic_trace(plain).code
    *_, output = nodes = [*traced.graph.nodes]
    output.args = (next(node for node in nodes if node.target == "act"),)
    traced.recompile()
    for run in (traced, torch.compile(traced, backend="eager"), torch.fx.Interpreter(traced).run):
        assert torch.equal(run(x), plain.act(plain.up(x)))


class Scriptable(nn.Module):
    def __init__(self):
        super().__init__()
        self.gamma = nn.Parameter(torch.randn(C))

    def forward(self, x):
        norm = x.norm(2, [1, 2], True)
        return x + self.gamma * x * norm / norm.mean(-1, True)


def test_torchscript():
    (fused, plain), x = pair(Block(Scriptable()).double()), torch.randn(IMAGE).double()
    torch.testing.assert_close(torch.jit.trace(fused, x)(2 * x), plain(2 * x))
    unfuse_grn(fused)
    assert torch.equal(torch.jit.script(fused)(x), plain(x))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, reentrant):
    models, x = pair(Block().to(device).double()), torch.randn(IMAGE, device=device).double()
    for model in models:
        checkpoint(model, x.requires_grad_(), use_reentrant=reentrant).sin().sum().backward()
    torch.testing.assert_close(*([one.grad for one in model.parameters()] for model in models))


def test_autocast_and_an_averaged_copy(device):
    fused, plain = pair(Block().to(device))
    averaged, x = torch.optim.swa_utils.AveragedModel(fused), torch.randn(IMAGE, device=device)
    averaged.update_parameters(fused)
    with torch.autocast(device, torch.bfloat16), fused_calls() as calls:
        torch.testing.assert_close(averaged(x), plain(x), rtol=0.05, atol=0.05)
    assert calls.call_count == 1


@pytest.mark.gpu
def test_a_cuda_graph():
    (fused, plain), x = pair(Block().cuda().double()), torch.randn(IMAGE).cuda().double()
    graphed = torch.cuda.make_graphed_callables(fused, (x.clone().requires_grad_(),))
    assert_same_step(graphed, plain, 2 * x)
