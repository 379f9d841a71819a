"""What we let the compiler assume of a Vulkan device, and what a compiled module needs of one."""

import re
import struct
from collections.abc import Iterator

# Every type is allowed, since a module asks the device only for those that it uses. The limits are those that
# Vulkan guarantees. IREE's named targets are each one maker's GPU, with its subgroup size and its limits.
_TARGET = """
#hal.device.target<"vulkan", [#hal.executable.target<"vulkan-spirv", "vulkan-spirv-fb", {{
  iree_codegen.target_info = #iree_gpu.target<
    arch = "", features = "spirv:v1.6,cap:Shader,cap:SignedZeroInfNanPreserve,ext:SPV_KHR_float_controls",
    wgp = <compute = fp64|fp32|fp16|int64|int32|int16|int8, storage = b64|b32|b16|b8,
      subgroup = {operations}, subgroup_size_choices = [{size}],
      max_workgroup_sizes = [128, 128, 64], max_thread_count_per_workgroup = 128,
      max_workgroup_memory_bytes = 16384, max_workgroup_counts = [65535, 65535, 65535]>>}}>]> : !hal.device
"""

_MAGIC = struct.pack("<I", 0x07230203)
_OP_EXECUTION_MODE, _OP_CAPABILITY = 16, 17
_PREAMBLE = {10, 11, 14, 15, _OP_EXECUTION_MODE, _OP_CAPABILITY}  # the instructions that come first in a shader
_PRESERVE = 4461  # the execution mode SignedZeroInfNanPreserve
_FEATURE_OF_CAPABILITY = {
    9: "shaderFloat16",
    10: "shaderFloat64",
    11: "shaderInt64",
    22: "shaderInt16",
    39: "shaderInt8",
    4433: "storageBuffer16BitAccess",
    4448: "storageBuffer8BitAccess",
}


def target_flag(subgroup: int | None = None) -> str:
    """Without the size of a subgroup, the compiler uses no operation that depends on it."""
    target = _TARGET.format(operations="shuffle|arithmetic" if subgroup else "none", size=subgroup or 32)
    return "--iree-hal-target-device=" + " ".join(target.split())


def preserving_modes(function: str, code: str) -> list[str]:
    """Operations that stop a driver from assuming that the function's floats are never NaN, infinite or −0."""
    widths = sorted(set(re.findall(r"[ <(x]f(16|32|64)\b", code)))
    return [f'spirv.ExecutionMode @{function} "SignedZeroInfNanPreserve", {bits}' for bits in widths]


def needed_features(binary: bytes) -> list[str]:
    """The optional features of Vulkan that the shaders in an IREE module use."""
    features = set()
    for shader in re.finditer(re.escape(_MAGIC), binary):
        for opcode, operands in _preamble(binary, shader.start()):
            if opcode == _OP_CAPABILITY and operands[0] in _FEATURE_OF_CAPABILITY:
                features.add(_FEATURE_OF_CAPABILITY[operands[0]])
            elif opcode == _OP_EXECUTION_MODE and operands[1] == _PRESERVE:
                features.add(f"shaderSignedZeroInfNanPreserveFloat{operands[2]}")
    return sorted(features)


def _preamble(binary: bytes, start: int) -> Iterator[tuple[int, tuple[int, ...]]]:
    at = start + 20  # past the header
    while True:
        opcode, words = struct.unpack_from("<2H", binary, at)
        if opcode not in _PREAMBLE or not words:
            return
        yield opcode, struct.unpack_from(f"<{words - 1}I", binary, at + 4)
        at += 4 * words
