"""Every kernel family compiles to the instructions it is meant to have. No GPU is needed."""

import math
import re
import struct

import numba
import numpy as np
import pytest
import torch
from cases import (
    AWKWARD,
    FAMILIES,
    TRANSPOSED,
    PlanningBackend,
    backward_job,
    cuda_fuses,
    cuda_plan,
    gpu_launches,
    gpu_plan,
    planned_as_large,
    thorough,
    tuning,
    views_of,
)

import numba_gelu_sum
from _numba_gelu_sum.cuda import grouping, launches
from _numba_gelu_sum.cuda.runtime import compiler
from _numba_gelu_sum.numerics.arithmetic import bitcast
from _numba_gelu_sum.ops import reduce as reduce_op
from _numba_gelu_sum.ops import segments

pytest.importorskip("numba_cuda", reason="needs numba-cuda")

STEPPED = next(case for case in FAMILIES if case.step > 1)  # strided at any size and in any dtype
FIRST_OF_EACH = list({case.family: case for case in [*reversed(FAMILIES), STEPPED]}.values())


def backward_launch(dtype):
    return cuda_plan(backward_job(dtype))[0]


def ptx_of(planned, capability):
    return compiler.ptx(planned, capability, numba_gelu_sum.load_kernel)


def compiled(planned, capability):
    """The PTX, once it is known to assemble and to take the arguments as they are packed."""
    text = ptx_of(planned, capability)
    assert compiler.assemble(text, capability).startswith(b"\x7fELF")
    entry = text[text.index(".entry") :]
    offset = 0
    pattern = r"\.param (?:\.align (\d+) )?\.[usfb](\d+) [^[,]+(?:\[(\d+)\])?"
    for alignment, bits, length in re.findall(pattern, entry[: entry.index(")")]):
        size = int(bits) // 8
        offset += -offset % int(alignment or size) + size * int(length or 1)
    assert offset == struct.calcsize(launches.parameters_of(planned).codes)
    return text


@pytest.mark.parametrize(
    ("dtype", "capability"),
    [
        ("float32", (9, 0)),
        ("bfloat16", (9, 0)),
        ("float16", (7, 5)),
        thorough("float16", (9, 0)),
        thorough("float32", (7, 5)),
        thorough("bfloat16", (7, 5)),
    ],
    ids=str,
)
@pytest.mark.parametrize("case", [*FIRST_OF_EACH, "backward"], ids=str)
@planned_as_large()
def test_tuned_kernels_load_wide_and_stay_in_float32_registers(case, dtype, capability):
    if case == "backward":
        planned = backward_launch(dtype)
    else:
        planned = gpu_launches(case.tensor(getattr(torch, dtype), "cpu"), case.dim)[0]
    text = compiled(planned, capability)
    wide = re.search(r"ld\.global\S*\.(v4\.b32|v2\.b64)|cp\.async\.cg", text)
    assert bool(wide) == (planned.variant.family != "strided")
    assert "ex2.approx" in text
    assert ".f64" not in text
    assert not re.search(r"\b(ld|st)\.local|\batom\.|\bred\.", text)


@pytest.mark.parametrize("capability", [(7, 5), (9, 0)], ids=str)
def test_the_plain_kernel_stays_in_float32(capability):
    assert ".f64" not in compiled(gpu_plan((4, 14, 40), 0)[1][0], capability)


@pytest.mark.parametrize("capability", [(7, 5), (9, 0)], ids=str)
def test_the_general_kernel_uses_float64_only_to_read_or_write_it(capability):
    text = compiled(gpu_plan((1 << 20,), 0)[1][1], capability)
    assert set(re.findall(r"^\s+(\w+)\S*\.f64", text, re.MULTILINE)) <= {"cvt", "mov"}
    assert not re.search(r"\b(ld|st)\.local|\batom\.|\bred\.", text)


@pytest.mark.parametrize(
    ("source", "target"),
    [
        *(("float16", target) for target in ("float16", "bfloat16", "float32")),
        *(("float64", target) for target in ("float16", "bfloat16", "float64")),
        ("float32", "float64"),
    ],
)
def test_other_result_dtypes_are_stored_in_the_widest_pieces(source, target):
    (planned,) = gpu_plan((16, 64), 0, source, target=target)[1]
    outputs = 16 // getattr(torch, source).itemsize  # of a thread, which stores them together
    stores = re.findall(r"st\.global(?:\.v(\d))?\.b(\d+)", compiled(planned, (9, 0)))
    widths = [int(count or 1) * int(bits) // 8 for count, bits in stores]
    size, sum_size = getattr(torch, target).itemsize, 8 if "float64" in (source, target) else 4
    widest = min(16, outputs * size)
    # One at a time where they are not aligned, and the same for the sums of a first pass.
    assert set(widths) == {widest, size, 16, sum_size}
    of_sums = outputs * sum_size // 16 if widest == 16 and size != sum_size else 0
    assert widths.count(widest) == outputs * size // widest + of_sums


@pytest.mark.parametrize("form", ["none", "tanh"])
def test_float64_and_wide_indices_are_never_narrowed(form):
    text = compiled(gpu_plan((9, 1 << 32), 0, "float64", form)[1][0], (7, 5))
    assert "fma.rn.f64" in text and "ld.global.nc.v2.b64" in text
    assert not re.search(r"\.f32|mul\.wide\.s32|\b(ld|st)\.local", text)


@pytest.mark.parametrize(
    ("shape", "dim", "of", "capability"),
    [
        ((64, 40, 256), 1, None, (7, 5)),
        ((64, 40, 256), 1, "weight", (9, 0)),
        ((64, 40, 1027), 2, None, (9, 0)),
        ((64, 40, 9), 2, None, (9, 0)),
        ((64, 40, 13), 2, "x", (7, 5)),
    ],
)
@planned_as_large(False)
def test_kernels_with_more_operands_stay_in_float32_registers(shape, dim, of, capability):
    x = torch.empty(shape, dtype=torch.bfloat16)
    given = {"x": x, "weight": x[..., :1].clone(), "bias": torch.empty(shape[-1])}
    views = views_of(**given, grad_output=x.sum(dim), out=given.get(of, x.sum(dim)))
    request = reduce_op.ReduceOptions(None, (dim,), False, "none")
    jobs = (
        reduce_op.backward_jobs(views, request, of, cuda_fuses)
        if of
        else reduce_op.forward_jobs(views, request, cuda_fuses)
    )
    text = compiled(cuda_plan(jobs[-1])[0], capability)
    assert "ex2.approx" in text and not re.search(r"\.f64|\b(ld|st)\.local", text)


@pytest.mark.parametrize(
    ("dtype", "capability"), [(torch.bfloat16, (9, 0)), thorough(torch.float32, (7, 5))], ids=str
)
def test_segment_kernels_load_wide_and_stay_in_float32_registers(dtype, capability):
    x, result = torch.empty(9000, 64, dtype=dtype), torch.empty(7, 64, dtype=dtype)
    offsets, request = torch.arange(8), segments.SegmentOptions(True, "none")
    backend = PlanningBackend(cuda_plan)
    segments.forward_program(backend, views_of(x=x, out=result, offsets=offsets), request)
    segments.backward_program(
        backend, views_of(x=x, out=x, offsets=offsets, grad_output=result), request, ["x"]
    )
    assert len(backend.launches) == 3
    # A graph's gradients: x's with the edges', and then the weights'.
    ends = dict.fromkeys(["index", "order", "source", "source_order"], torch.empty(9000).int())
    given = {"x": result, "grad_output": result, "weight": x[:, :1].clone(), "bias": x, **ends}
    given |= dict.fromkeys(["offsets", "source_offsets"], offsets.int())
    backend.fuses, request = lambda job: True, request._replace(mean=False)
    segments.backward_program(
        backend, views_of(**given, out=x, stored=result), request, ["bias", "x"]
    )
    segments.backward_program(backend, views_of(**given, out=given["weight"]), request, ["weight"])
    assert len(backend.launches) == 6
    for planned in {one.variant: one for one in backend.launches}.values():
        text = compiled(planned, capability)
        assert "ld.global.nc.v4.b32" in text
        assert not re.search(r"\.f64|\b(ld|st)\.local|\s(atom|red)\.", text)


@pytest.mark.parametrize("capability", [(9, 0), (7, 5)], ids=str)
def test_the_grouping_kernel_fits_its_large_block(capability):
    planned = grouping.plan(
        grouping.EdgeIndex(9000, 8, 700, True), grouping.EdgeIndex(), True, True, tuning()
    )
    assert not re.search(r"\.f(32|64)|\b(ld|st)\.local", compiled(planned, capability))
    assert math.prod(planned.block) <= 1024 and planned.shared_bytes <= 48 << 10


@pytest.mark.parametrize("capability", [(9, 0), thorough((7, 5))], ids=str)
@pytest.mark.parametrize("case", [AWKWARD[0], TRANSPOSED[0], TRANSPOSED[-1]], ids=str)
@planned_as_large()
def test_kernels_for_awkward_layouts_stay_in_float32_registers(case, capability):
    x, request = case.tensor(torch.bfloat16, "cpu"), reduce_op.ReduceOptions(1, (0,), False, "none")
    grad_output = x.sum(0).contiguous()
    (job,) = reduce_op.backward_jobs(
        views_of(x=x, out=x, grad_output=grad_output), request, "x", cuda_fuses
    )
    for planned in (*gpu_launches(x, 0), *cuda_plan(job)):
        assert not re.search(r"\.f64|\b(ld|st)\.local", compiled(planned, capability))


def test_a_greedy_kernel_is_kept_to_the_registers_that_the_largest_block_has():
    loads = [f"ld.volatile.global.b32 %r{k}, [%rd0+{4 * k}];" for k in range(200)]
    stores = [f"st.volatile.global.b32 [%rd0+{4 * k}], %r{199 - k};" for k in range(200)]
    text = f"""
        .version 8.0
        .target sm_90
        .address_size 64
        .visible .entry greedy(.param .u64 start) {{
            .reg .b32 %r<200>; .reg .b64 %rd<1>; ld.param.u64 %rd0, [start];
            {" ".join(loads + stores)} ret;
        }}
    """
    code = compiler.assemble(text, (9, 0))
    # The cubin's attribute 0x2f holds the function's number and then its count of registers.
    (registers,) = re.findall(rb"(?s)\x04\x2f\x08\x00....(.)\x00\x00\x00", code)
    assert 64 < ord(registers) <= 65536 // 512


def test_the_cache_key_has_nvvms_release():
    signed = ptx_of(gpu_plan((4, 14, 40), 0)[1][0], (9, 0))
    assert f", V{compiler.require_toolkit().nvvm}\n" in signed


def test_ptx_that_is_too_new_for_the_linker_is_explained():
    text = ptx_of(gpu_plan((4, 14, 40), 0)[1][0], (9, 0))
    _, nvvm, linker = compiler.require_toolkit()
    with pytest.raises(RuntimeError, match=rf"(?s)nvJitLink {linker} .*{nvvm}.*99\.0.*Upgrade"):
        compiler.assemble(re.sub(r"\.version \S+", ".version 99.0", text), (9, 0))


def test_both_devices_can_compile_a_shared_helper_in_turn():
    def on_the_cpu():
        return numba.njit(lambda bits: bitcast(bits))(np.int32(0x40000000))

    assert on_the_cpu() == 2
    ptx_of(gpu_plan((64, 4096), 0, "bfloat16")[1][0], (8, 6))
    assert on_the_cpu() == 2


@pytest.mark.parametrize(
    ("body", "unwritten"),
    [
        ("mov.u32 %r1, %tid.x; st.global.v2.b32 [%rd1+4], {%r1, %r2};", {"%rd1", "%r2"}),
        ("mov.u32 %r1, 0; $L1: add.s32 %r1, %r1, 1; setp.lt.s32 %p1, %r1, 9; @%p1 bra $L1;", set()),
        ("$L1: setp.lt.s32 %p1, %r1, 9; mov.u32 %r1, 0; @%p1 bra $L1;", {"%r1"}),
        ("mov.pred %p1, 1; @%p1 bra $L1; mov.u32 %r1, 0; $L1: mov.u32 %r2, %r1;", {"%r1"}),
        ("bra.uni $L2; $L1: mov.u32 %r2, %r1; ret; $L2: mov.u32 %r1, 0; bra.uni $L1;", set()),
    ],
)
def test_a_register_that_some_path_leaves_unwritten_is_found(body, unwritten):
    text = ".entry kernel()\n{\n.reg .b32 %r<3>;\n" + body.replace("; ", ";\n") + "\nret;\n}"
    assert compiler.read_before_written(text) == unwritten


def test_a_miscompiled_kernel_is_never_assembled(monkeypatch):
    planned = gpu_plan((4, 14, 40), 0)[1][0]
    spoilt = re.sub(r"mov\.u32\s+%r\d+, %tid\.x;", "", ptx_of(planned, (9, 0)))
    monkeypatch.setattr("numba.cuda.compile", lambda *args, **options: (spoilt, None))
    with pytest.raises(RuntimeError, match="miscompiled"):
        ptx_of(planned, (9, 0))


def test_the_loop_that_nvvm_once_miscompiled():
    x, bias = torch.empty(64, 133313), torch.empty(133313)
    request = reduce_op.ReduceOptions(1, (0,), False, "none")
    (job,) = reduce_op.forward_jobs(views_of(x=x, out=bias, bias=bias), request, cuda_fuses)
    assert not compiler.read_before_written(compiled(cuda_plan(job)[0], (9, 0)))


def test_a_gpu_that_is_newer_than_the_assembler():
    """No release knows these, as CUDA 12.8 does not know 10.3 or 12.1."""
    planned = gpu_plan((4, 14, 40), 0)[1][0]
    _, code = compiler.cubin(planned, (9, 7), numba_gelu_sum.load_kernel)
    assert compiler.architecture((9, 7)) == (9, 0) and code.startswith(b"\x7fELF")
    with pytest.raises(RuntimeError, match=r"does not support compute capability 99\.0"):
        compiler.architecture((99, 0))


def test_assembling_prints_nothing(capfd):
    compiled(gpu_plan((4, 14, 40), 0)[1][0], (9, 0))
    assert capfd.readouterr() == ("", "")
