"""Every signature, constant and struct of the bindings, as a C++ compiler reads them in HIP's headers."""

import ctypes
import os
import re
import subprocess
from pathlib import Path

import pytest
from needs import require
from terrazzo_amd import libhip

#: What came with HIP 6, or just before it.
RECENT = ["hipGetDevicePropertiesR0600", "hipModuleLaunchCooperativeKernel"]

# Spells a type by what matters to a caller: its class and its width, and the same of what it points at.
PRELUDE = r"""
#include <hip/hip_runtime_api.h>
#include <cstddef>
#include <string>
#include <type_traits>

template <class T> std::string spell() {
  using Pointee = std::remove_cv_t<std::remove_pointer_t<T>>;
  if constexpr (std::is_pointer_v<T> && (std::is_class_v<Pointee> || std::is_void_v<Pointee>)) return "*";
  else if constexpr (std::is_pointer_v<T>) return "*" + spell<Pointee>();
  else if constexpr (std::is_array_v<T>)
    return spell<std::remove_extent_t<T>>() + "x" + std::to_string(std::extent_v<T>);
  else if constexpr (std::is_enum_v<T>) return spell<std::underlying_type_t<T>>();
  else if constexpr (std::is_same_v<T, char>) return "char";
  else
    return (std::is_floating_point_v<T> ? "f" : std::is_unsigned_v<T> ? "u" : "i") +
           std::to_string(sizeof(T));
}
template <class... T> std::string signature(hipError_t (*)(T...)) {
  return (std::string() + ... + (spell<T>() + " "));
}
#define FUNCTION(name) puts(signature((decltype(&name))nullptr).c_str());
#define NUMBER(expression) printf("%ld\n", (long)(expression));
#define FIELD(name) \
  printf("%zu %s\n", offsetof(Properties, name), spell<decltype(Properties::name)>().c_str());
#define Properties hipDeviceProp_tR0600
"""


def spell(type):
    if issubclass(type, ctypes._Pointer):
        return "*" + spell(type._type_)
    if issubclass(type, ctypes.Array):
        return f"{spell(type._type_)}x{type._length_}"
    kind = "f" if type._type_ in "fd" else "u" if type._type_.isupper() else "i"
    named = {ctypes.c_void_p: "*", ctypes.c_char_p: "*char", ctypes.c_char: "char"}
    return named.get(type, f"{kind}{ctypes.sizeof(type)}")


@pytest.fixture(params=["installed", pytest.param("in Triton's wheel", marks=pytest.mark.peer)])
def headers(request):
    """The folder that holds hip/hip_runtime_api.h."""
    if request.param == "installed":
        folders = [os.environ.get("TERRAZZO_HIP_INCLUDE", ""), "/opt/rocm/include", "/usr/include"]
    else:
        folders = [request.getfixturevalue("peer").package / "backends/amd/include"]
    found = [Path(folder) for folder in folders if Path(folder, "hip/hip_runtime_api.h").is_file()]
    require("elf toolchain")
    if not found:
        pytest.skip("needs HIP's headers in TERRAZZO_HIP_INCLUDE")
    return found[0]


def test_the_bindings_agree_with_the_header(headers, tmp_path):
    major = int(re.search(r"HIP_VERSION_MAJOR (\d+)", (headers / "hip/hip_version.h").read_text())[1])
    expected = {
        f"FUNCTION({symbol})": " ".join(map(spell, parameters))
        for symbol, *parameters in libhip.LibHIP.signatures.values()
        if major >= 6 or symbol not in RECENT
    }
    expected |= {f"NUMBER({each.name})": str(each.value) for each in (*libhip.Status, *libhip.Attribute)}
    expected["NUMBER(hipStreamCaptureStatusNone + hipEventDefault)"] = "0"
    expected["NUMBER(HIP_VERSION / 10000000)"] = str(major)
    if major >= 6:
        expected["NUMBER(sizeof(Properties))"] = str(libhip.PROPERTIES_BYTES)
        expected |= {
            f"FIELD({name})": f"{at} {spell(type)}" for name, (at, type) in libhip.PROPERTIES.items()
        }
    source, program = tmp_path / "header.cpp", tmp_path / "header"
    source.write_text(PRELUDE + "int main() {\n" + "\n".join(expected) + "\n}")
    # The second macro leaves out the overloads for C++, so that each name has one type.
    flags = ["-std=c++17", "-D__HIP_PLATFORM_AMD__", "-D__HIP_DISABLE_CPP_FUNCTIONS__", f"-I{headers}"]
    subprocess.run(["g++", *flags, source, "-o", program], check=True)
    lines = subprocess.check_output([program], text=True).splitlines()
    assert dict(zip(expected, map(str.strip, lines), strict=True)) == expected
