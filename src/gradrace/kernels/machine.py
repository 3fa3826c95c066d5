"""This processor: its vector width, and LLVM set up to compile for it."""

from functools import cache
from typing import Any

import llvmlite
import llvmlite.binding as llvm


@cache
def _features() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.get_host_cpu_features()


def vector_bytes() -> int:
    features = _features()
    return 64 if features.get("avx512f") else 32 if features.get("avx") else 16


def is_x86() -> bool:
    return "sse2" in _features()


def converts_float16() -> bool:
    """Returns whether the processor converts float16 itself, as all but the oldest x86 do."""
    return bool(_features().get("f16c", True))


def gains_by_bfloat16() -> bool:
    """Returns whether a kernel's products are best done in bfloat16.

    Processors with AMX have these instructions too, but their speed in bfloat16 lies in AMX alone.
    """
    return bool(_features().get("avx512bf16") and not _features().get("amx-bf16"))


@cache
def identity() -> str:
    """Returns everything about this machine that compiled code depends on."""
    return f"{llvmlite.__version__} {llvm.get_process_triple()} {_features().flatten()}"


def _target_machine() -> Any:
    features = _features().flatten()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(llvm.get_host_cpu_name(), features, opt=2, jit=True)


def compile_module(source: str) -> bytes:
    """Compiles LLVM's language into object code, without reordering floating-point arithmetic."""
    machine = _target_machine()
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # Kernels come vectorised and unrolled, so these passes would only cost time.
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return bytes(machine.emit_object(module))


@cache
def _engine() -> Any:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine())


def load(code: bytes, symbol: str) -> int:
    """Links object code into this process and gives the address of one function in it."""
    _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
    _engine().finalize_object()
    return int(_engine().get_function_address(symbol))
