"""Builds the extension, with the kernels compiled once per instruction set and precision."""

import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, PlatformError

AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl"]
# Keyed by the compiler's predefined target macro. Other targets get only the scalar backend.
VECTOR_ISAS: dict[str, dict[str, list[str]]] = {
    "__x86_64__": {"avx512": AVX512, "avx2": AVX2},
    "__aarch64__": {"neon": []},
}
SOURCE_DIRECTORY = Path("src_c")
PER_FAMILY_SOURCE = "elementwise/kernels.c"
PER_BACKEND_SOURCES = [
    "rows/*.c",
    "layout/gather_scatter.c",
    "elementwise/driver.c",
    "elementwise/parameters.c",
]
COMMON_SOURCES = [
    "dispatch.c",
    "layout/layout.c",
    "runtime/thread_pool.c",
    "runtime/allocator.c",
    "runtime/scratch.c",
    "scan/logaddexp.c",
]
# Outside the temporary build directory, which pip recreates for every install.
OBJECT_DIRECTORY = Path("build", "objects")
# These override the user's CFLAGS: the error bounds require strict floating-point semantics.
REQUIRED_FLAGS = [
    "-std=gnu11",
    "-O3",
    "-g0",
    "-fno-fast-math",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fvisibility=hidden",
]
# By default, GCC does not interleave unrolled iterations, and compiles short copies to `rep movs`.
GCC_TUNING_FLAGS = [
    "-fschedule-insns",
    "-fsched-pressure",
    "--param=sched-pressure-algorithm=2",
    "-fno-tree-loop-distribute-patterns",
]
# Clang interleaves unrolled iterations only when tuning for an in-order core. Zig's driver would
# interpret -mtune as the target instruction set.
CLANG_X86_TUNING_FLAGS = ["-Xclang", "-tune-cpu", "-Xclang", "atom"]

# Linking with these flags adds startup code that enables flush-to-zero for the entire process.
UNSAFE_LINKER_FLAGS = {"-Ofast", "-ffast-math", "-funsafe-math-optimizations"}
CLANG_REQUIRED_MESSAGE = (
    "fastact needs clang on Windows, because MSVC has no vector operators. Zig has clang: run "
    r"`python -m pip install --target C:\zig ziglang==0.17.1`, and then "
    r"`set CC=C:\zig\ziglang\zig.exe cc -target x86_64-windows-gnu`."
)

TranslationUnit = tuple[Path, list[str]]  # a source file and its additional flags


class Toolchain(NamedTuple):
    """The commands for one architecture."""

    compiler: list[str]
    linker: list[str]
    libraries: list[str]

    def get_predefined_macros(self) -> set[str]:
        return set(
            re.findall(r"#define (\w+)", run_command([*self.compiler, "-dM", "-E", "-xc", "-"]))
        )

    def probe_flags(
        self, flags: list[str], source: str = "int main(void) { return 0; }\n"
    ) -> list[str]:
        """Returns `flags` if `source` compiles and links with them, otherwise []."""
        with tempfile.TemporaryDirectory() as directory:
            probe = Path(directory, "probe.c")
            probe.write_text(source)
            try:
                run_command(
                    [*self.compiler, *flags, "-Werror", "-c", str(probe), "-o", f"{probe}.o"]
                )
                run_command([*self.linker, *flags, f"{probe}.o", "-o", f"{probe}.so"])
            except CompileError:
                return []
        return flags


def run_command(command: list[str]) -> str:
    completed_process = subprocess.run(
        command, input="", stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
    )
    if completed_process.returncode:
        raise CompileError(f"{shlex.join(command)}\n{completed_process.stdout}")
    return completed_process.stdout


def get_windows_toolchain() -> Toolchain:
    """Reads the environment, because Python's build settings on Windows are for MSVC."""

    def split_environment_variable(variable: str, default: str = "") -> list[str]:
        text = os.environ.get(variable) or default
        return [text] if os.path.isfile(text) else shlex.split(text.replace("\\", "\\\\"))

    clang = split_environment_variable("CC", "clang")
    if not shutil.which(clang[0]) or Path(clang[0]).stem.lower() in ("cl", "clang-cl"):
        raise PlatformError(CLANG_REQUIRED_MESSAGE)
    free_threaded = sysconfig.get_config_var("Py_GIL_DISABLED")
    python_library = (
        f"python{sys.version_info.major}{sys.version_info.minor}{'t' * bool(free_threaded)}"
    )
    defines = ["-DMS_WIN64="] + ["-DPy_GIL_DISABLED=1"] * bool(free_threaded)
    toolchain = Toolchain(
        [*clang, *split_environment_variable("CFLAGS"), *defines],
        [*clang, "-shared", *split_environment_variable("LDFLAGS")],
        [f"-l{python_library}"],
    )
    if (
        "__clang__" not in toolchain.get_predefined_macros()
    ):  # GCC misaligns AVX registers on Windows' stack
        raise PlatformError(CLANG_REQUIRED_MESSAGE)
    return toolchain


def get_posix_toolchains(compiler: list[str], linker: list[str]) -> Iterator[Toolchain]:
    """On macOS, one command may list several architectures, each with different backends."""

    def remove_arch_flags(command: list[str]) -> list[str]:
        pairs = zip(["", *command], command, strict=False)
        return [argument for previous, argument in pairs if "-arch" not in (previous, argument)]

    architectures = re.findall(
        r"-arch\s+(\w+)", os.environ.get("ARCHFLAGS") or " ".join(compiler + linker)
    )
    for arch_flags in [["-arch", name] for name in dict.fromkeys(architectures)] or [[]]:
        commands = (remove_arch_flags(command) + arch_flags for command in (compiler, linker))
        yield Toolchain(next(commands), next(commands), ["-lm", "-pthread"])


def find_sources(patterns: list[str]) -> list[Path]:
    return [source for pattern in patterns for source in sorted(SOURCE_DIRECTORY.glob(pattern))]


def generate_backend_units(toolchain: Toolchain, macros: set[str]) -> Iterator[TranslationUnit]:
    tuning_flags = [] if "__clang__" in macros else toolchain.probe_flags(GCC_TUNING_FLAGS)
    elementwise_tuning_flags = (
        toolchain.probe_flags(CLANG_X86_TUNING_FLAGS) if "__x86_64__" in macros else []
    )
    registry = (SOURCE_DIRECTORY / "activations.def").read_text("utf-8")
    families = sorted(
        set(re.findall(r"^(?:ACTIVATION|INTERNAL_KERNEL)\(\w+, (\w+)", registry, re.MULTILINE))
    )
    isas = next(
        (target_isas for target, target_isas in VECTOR_ISAS.items() if target in macros), {}
    )
    for isa, isa_flags in (isas | {"scalar": ["-fno-tree-vectorize"]}).items():
        for bits in (32, 64):
            flags = [f"-DFA_ISA={isa}", f"-DFA_BITS={bits}", *isa_flags, *tuning_flags]
            yield from ((source, flags) for source in find_sources(PER_BACKEND_SOURCES))
            for family in families:
                family_flags = [
                    f"-DFA_FAMILY={family}",
                    f"-DFA_BUILDS_{family}=~,KEEP",
                    *elementwise_tuning_flags,
                ]
                yield SOURCE_DIRECTORY / PER_FAMILY_SOURCE, flags + family_flags


def get_openmp_flags(toolchain: Toolchain, macros: set[str]) -> list[str]:
    """Returns [] on Windows, where Python would not find the OpenMP runtime's DLL."""
    if os.environ.get("FASTACT_OPENMP") == "0" or "_WIN32" in macros:
        return []
    program = "#include <omp.h>\nint main(void) { return omp_get_max_threads(); }\n"
    return toolchain.probe_flags(["-fopenmp", "-pthread"], program)


def is_up_to_date(object_path: Path) -> bool:
    """Whether `object_path` is newer than every input in its dependency (.d) file."""
    try:
        make_rule = object_path.with_suffix(".d").read_text().replace("\\\n", " ")
        inputs = re.findall(r"(?:\\ |\S)+", make_rule.partition(": ")[2])
        newest_mtime = max(os.path.getmtime(path.replace("\\ ", " ")) for path in inputs)
        return newest_mtime < object_path.stat().st_mtime
    except OSError, ValueError:
        return False


class BuildKernels(build_ext):
    def compile_unit(self, compiler: list[str], unit: TranslationUnit) -> str:
        """Objects are cached by a hash of the command, so changed flags force a recompile."""
        source, flags = unit
        command = [*compiler, *REQUIRED_FLAGS, *flags, f"-I{SOURCE_DIRECTORY}"]
        directory = OBJECT_DIRECTORY / hashlib.sha256(repr(command).encode()).hexdigest()[:12]
        object_path = directory / source.parent.name / f"{source.stem}.o"
        if self.force or not is_up_to_date(object_path):
            object_path.parent.mkdir(parents=True, exist_ok=True)
            dependency_flags = ["-MMD", "-MF", str(object_path.with_suffix(".d"))]
            sys.stderr.write(
                run_command(
                    [*command, *dependency_flags, "-c", str(source), "-o", str(object_path)]
                )
            )
        return str(object_path)

    def build_library(self, toolchain: Toolchain, extension: Extension, library_path: str) -> None:
        macros = toolchain.get_predefined_macros()
        openmp = get_openmp_flags(toolchain, macros)
        include_flags = [
            f"-I{directory}" for directory in (*self.include_dirs, numpy.get_include())
        ]
        # Cython omits the initializers of the newest PyTypeObject fields.
        binding_flags = ["-O2", "-Wno-missing-field-initializers", *include_flags]
        units = [(Path(source), binding_flags) for source in extension.sources]
        units += generate_backend_units(toolchain, macros)
        os_source = "os/windows.c" if "_WIN32" in macros else "os/posix.c"
        team_source = "runtime/team_openmp.c" if openmp else "runtime/team_native.c"
        units += [
            (source, openmp) for source in find_sources([*COMMON_SOURCES, os_source, team_source])
        ]
        # x87 extended precision would cause double rounding.
        compiler = toolchain.compiler + ["-msse2", "-mfpmath=sse"] * ("__i386__" in macros)
        compiler += [f"-D{name}={value}" for name, value in self.define or []]
        with ThreadPoolExecutor(self.parallel or os.process_cpu_count()) as pool:
            objects = list(pool.map(partial(self.compile_unit, compiler), units))
        linker = [argument for argument in toolchain.linker if argument not in UNSAFE_LINKER_FLAGS]
        linker += [f"-L{directory}" for directory in self.library_dirs]
        linker += [f"-Wl,-rpath,{directory}" for directory in self.rpath]
        libraries = [*toolchain.libraries, *(f"-l{name}" for name in self.libraries)]
        run_command([*linker, *objects, *libraries, *openmp, "-o", library_path])

    def build_extension(self, extension: Extension) -> None:
        if self.plat_name.startswith("win"):
            toolchains = [get_windows_toolchain()]
        else:
            toolchains = list(
                get_posix_toolchains(self.compiler.compiler_so, self.compiler.linker_so)
            )
        module_path = Path(self.get_ext_fullpath(extension.name))
        module_path.parent.mkdir(parents=True, exist_ok=True)
        # Link in a temporary directory, because a linker may write extra files next to its output.
        with tempfile.TemporaryDirectory() as directory:
            library_paths = [
                tempfile.mkdtemp(dir=directory) + f"/{module_path.name}" for _ in toolchains
            ]
            for toolchain, library_path in zip(toolchains, library_paths, strict=True):
                self.build_library(toolchain, extension, library_path)
            module_path.unlink(missing_ok=True)  # a running process may have it mapped
            if len(library_paths) > 1:
                run_command(["lipo", "-create", *library_paths, "-output", str(module_path)])
            else:
                shutil.copy(library_paths[0], module_path)


setup(
    ext_modules=cythonize(
        [Extension("fastact._core", ["fastact/_core.pyx"])], build_dir="build/cython"
    ),
    cmdclass={"build_ext": BuildKernels},
)
