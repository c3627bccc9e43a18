"""Every signature, constant and struct of the bindings, as a C++ compiler reads them in cuda.h."""

import ctypes
import enum
import subprocess

import pytest
from terrazzo_nvidia import libcuda

# Spells a type by what matters to a caller: its class and its width, and the same of what it points at.
PRELUDE = r"""
#include <cuda.h>
#include <cstddef>
#include <cstdio>
#include <string>
#include <type_traits>

template <class T> std::string spell() {
  using Pointee = std::remove_cv_t<std::remove_pointer_t<T>>;
  if constexpr (std::is_same_v<Pointee, CUlaunchConfig>) return "*LaunchConfig";
  else if constexpr (std::is_class_v<Pointee> || std::is_void_v<Pointee>) return "*";
  else if constexpr (std::is_pointer_v<T>) return "*" + spell<Pointee>();
  else if constexpr (std::is_same_v<T, char>) return "char";
  else if constexpr (std::is_floating_point_v<T>) return "f" + std::to_string(sizeof(T));
  else return (std::is_unsigned_v<T> ? "u" : "i") + std::to_string(sizeof(T));
}
template <class... T> std::string signature(CUresult (*)(T...)) {
  return (std::string() + ... + (" " + spell<T>()));
}
#define TEXT(name) #name
#define EXPANDED(name) TEXT(name)
#define FUNCTION(name) printf("%s%s\n", EXPANDED(name), signature((decltype(&name))nullptr).c_str());
#define NUMBER(expression) printf("%ld\n", (long)(expression));
"""

#: Where the bindings know more of a pointer than the header says, or less.
OPAQUE = {
    ("cuPointerGetAttribute", 0): "*",
    **dict.fromkeys([("cuLaunchKernel", 9), ("cuLaunchKernel", 10)], "**"),
    **dict.fromkeys([("cuLaunchKernelEx", 2), ("cuLaunchKernelEx", 3)], "**"),
}


def spell(type):
    if issubclass(type, ctypes._Pointer):
        return "*" + spell(type._type_)
    if issubclass(type, ctypes.Structure):
        return type.__name__
    kind = "f" if type._type_ in "fd" else "u" if type._type_.isupper() else "i"
    return {ctypes.c_void_p: "*", ctypes.c_char_p: "*char"}.get(type, f"{kind}{ctypes.sizeof(type)}")


@pytest.fixture
def agree(cuda_headers, tmp_path):
    """`agree({statement: line})`: with every cuda.h, each statement prints its line."""

    def run(expected, rename=lambda line: line):
        source = tmp_path / "header.cpp"
        source.write_text(PRELUDE + "int main() {\n" + "\n".join(expected) + "\n}")
        for folder in cuda_headers:
            subprocess.run(
                ["g++", "-std=c++17", f"-I{folder}", source, "-o", tmp_path / "header"], check=True
            )
            lines = subprocess.check_output([tmp_path / "header"], text=True).splitlines()
            assert dict(zip(expected, map(rename, lines), strict=True)) == expected

    return run


def test_signatures_and_versioned_names(agree):
    expected = {}
    for symbol, *parameters in libcuda.LibCUDA.signatures.values():
        spelt = [OPAQUE.get((symbol, k)) or spell(type) for k, type in enumerate(parameters)]
        expected[f"FUNCTION({symbol.removesuffix('_v2')})"] = " ".join([symbol, *spelt])
    # The first version of this one is bound on purpose, for the sake of older drivers.
    agree(expected, lambda line: line.replace("cuEventElapsedTime_v2", "cuEventElapsedTime"))


def test_constants(agree):
    groups = [each for each in vars(libcuda).values() if isinstance(each, enum.EnumMeta)]
    assert len(groups) >= 5
    agree({f"NUMBER({group.__doc__}{each.name})": str(each.value) for group in groups for each in group})


def test_structs(agree):
    expected = {}
    for name, struct in {
        "CUlaunchConfig": libcuda.LaunchConfig,
        "CUlaunchAttribute": libcuda.LaunchAttribute,
    }.items():
        expected[f"NUMBER(sizeof({name}))"] = ctypes.sizeof(struct)
        expected[f"NUMBER(alignof({name}))"] = ctypes.alignment(struct)
        for field, _ in struct._fields_:
            expected[f"NUMBER(offsetof({name}, {field}))"] = getattr(struct, field).offset
            expected[f"NUMBER(sizeof({name}::{field}))"] = getattr(struct, field).size
    for member in (
        "cooperative",
        "clusterDim.x",
        "clusterSchedulingPolicyPreference",
        "programmaticStreamSerializationAllowed",
    ):
        expected[f"NUMBER(offsetof(CUlaunchAttribute, value.{member}))"] = (
            libcuda.LaunchAttribute.value.offset
        )
    agree({statement: str(number) for statement, number in expected.items()})
