"""Asks the Vulkan loader for the features and limits that IREE's report of a device leaves out.

The structures are those of `vulkan_core.h`, cut down to the fields that we read.
"""

import ctypes
from ctypes import byref, c_uint8, c_uint32, c_void_p
from typing import Any, ClassVar

_VERSION_1_3 = 1 << 22 | 3 << 12
# The values of `sType`, by which Vulkan tells structures apart.
_APPLICATION, _INSTANCE, _PROPERTIES, _IDENTITY, _FLOAT_CONTROLS = 0, 1, 1000059001, 1000071004, 1000197000
_FEATURE_COUNT = 55
_FEATURES = {"shaderFloat64": 39, "shaderInt64": 40, "shaderInt16": 41}  # by their places in VkPhysicalDeviceFeatures


class _Chained(ctypes.Structure):
    _fields_: ClassVar[Any] = (("type", c_uint32), ("next", c_void_p))


class _Application(_Chained):
    _fields_ = (("names", c_void_p * 3), ("engine_version", c_uint32), ("api_version", c_uint32))


class _Instance(_Chained):
    _fields_ = (("flags", c_uint32), ("application", c_void_p), ("layers_and_extensions", c_void_p * 4))


class _Properties(_Chained):
    _fields_ = (("api_version", c_uint32), ("before", c_uint8 * 320), ("range", c_uint32), ("after", c_uint8 * 496))


class _Identity(_Chained):
    _fields_ = (("uuid", c_uint8 * 16), ("after", c_uint8 * 32))


class _FloatControls(_Chained):
    _fields_ = (("independence", c_uint32 * 2), ("preserves", c_uint32 * 3), ("after", c_uint32 * 12))


def further_reports() -> dict[str, str]:
    """For each device's UUID, more lines in the style of IREE's report."""
    loader = ctypes.CDLL("libvulkan.so.1")
    application = _Application(_APPLICATION, api_version=_VERSION_1_3)
    request = _Instance(_INSTANCE, application=ctypes.addressof(application))
    instance = c_void_p()
    if status := loader.vkCreateInstance(byref(request), None, byref(instance)):
        raise RuntimeError(f"vkCreateInstance failed with status {status}")
    try:
        count = c_uint32()
        loader.vkEnumeratePhysicalDevices(instance, byref(count), None)
        devices = (c_void_p * count.value)()
        loader.vkEnumeratePhysicalDevices(instance, byref(count), devices)
        return dict(_report(loader, c_void_p(device)) for device in devices if device)
    finally:
        loader.vkDestroyInstance(instance, None)


def _report(loader: ctypes.CDLL, device: c_void_p) -> tuple[str, str]:
    features = (c_uint32 * _FEATURE_COUNT)()
    loader.vkGetPhysicalDeviceFeatures(device, features)
    controls = _FloatControls(_FLOAT_CONTROLS)
    identity = _Identity(_IDENTITY, ctypes.addressof(controls))
    properties = _Properties(_PROPERTIES, ctypes.addressof(identity))
    loader.vkGetPhysicalDeviceProperties2(device, byref(properties))

    has = {name: features[place] for name, place in _FEATURES.items()}
    for bits, preserves in zip((16, 32, 64), controls.preserves, strict=True):
        has[f"shaderSignedZeroInfNanPreserveFloat{bits}"] = preserves
    words = " ".join(f"{name}={'yes' if present else 'no'}" for name, present in has.items())
    return bytes(identity.uuid).hex(), f"features: {words}\nlimits: maxStorageBufferRange={properties.range}\n"
