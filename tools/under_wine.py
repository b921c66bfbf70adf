"""Runs pytest on the Windows wheels under Wine, for `make test-windows`. Arguments go to pytest.

Python, the packages, a copy of this checkout, the caches and the temporary files all lie in the folder of a user whose
name has a space, a letter of the code page and one outside it.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import platformdirs

ROOT = Path(__file__).parents[1]
PREFIX = Path(os.environ.get("NINJALESS_WINE") or platformdirs.user_cache_path("ninjaless-wine")).absolute()
USER = "Zoë Łaska"
HOME = PREFIX / "drive_c" / "users" / USER
PYTHON, CLONE = HOME / "Python", HOME / "My Projects" / "ninjaless"
VERSION = "3.11"
READY = PREFIX / f"has-python-{VERSION}"
PINS = ("torch==2.11.0", "triton-windows==3.6.*", "cuda-toolkit[cccl,crt,cudart,nvrtc]==13.0.*", "pip")
# Wheels built with Rust need this library, which Wine 8 lacks. An older function does the same.
RANDOM_LIBRARY = "LIBRARY bcryptprimitives.dll\nEXPORTS\nProcessPrng=advapi32.SystemFunction036\n"
PROGRAMS = {
    "wine": "apt-get install --no-install-recommends wine wine64",
    "ld": "apt-get install binutils",
    "micromamba": "install it, to fetch a Windows Python from conda-forge",
}
WINE = {
    "WINEPREFIX": str(PREFIX),
    "USER": USER,
    "LC_ALL": "C.UTF-8",
    "WINEDEBUG": "-all",
    # Microsoft's own C and C++ libraries. No installer or debugger may open a dialog and wait.
    "WINEDLLOVERRIDES": "ucrtbase,vcruntime140,vcruntime140_1,msvcp140=n,b;"
    "mscoree,mshtml,winemenubuilder.exe,winedbg.exe=",
    "KMP_AFFINITY": "disabled",  # Intel's OpenMP asks Wine for what it lacks
    "OMP_NUM_THREADS": "1",
    "WINEPATH": rf"C:\users\{USER}\Python;C:\users\{USER}\Python\Scripts",
}


def wine(*command, folder=PREFIX):
    """Its status. Python under Wine cannot use a Linux file as a standard stream, so its output comes by a pipe."""
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(["wine", *command], 0, cwd=folder, env=WINE, **streams) as process:
        shutil.copyfileobj(process.stdout, open(sys.stdout.fileno(), "wb", 0, closefd=False))  # noqa: SIM115
    return process.returncode


def set_up_wine():
    PREFIX.mkdir(parents=True, exist_ok=True)
    if wine("winecfg", "-v", "win10"):
        sys.exit(f"Wine could not set up {PREFIX}")
    if not (library := PREFIX / "drive_c" / "windows" / "system32" / "bcryptprimitives.dll").exists():
        (exports := PREFIX / "exports.def").write_text(RANDOM_LIBRARY)
        subprocess.run(["ld", "-m", "i386pep", "--shared", "-e", "0", "-o", library, exports], check=True)
    shutil.rmtree(PYTHON, ignore_errors=True)
    conda = ["--platform", "win-64", "--override-channels", "-c", "conda-forge", f"python={VERSION}"]
    subprocess.run(["micromamba", "create", "-yq", "-p", PYTHON, *conda], check=True)
    shutil.rmtree(PYTHON / "lib", ignore_errors=True)  # laid out for Linux; to Wine it is a second `Lib`
    READY.touch()


def install_packages():
    target = ["--python-platform", "windows", "--python-version", VERSION, "--target", PYTHON / "Lib" / "site-packages"]
    wanted = [*PINS, "-r", ROOT / "pyproject.toml", "--extra", "dev"]
    subprocess.run([sys.executable, "-m", "uv", "pip", "install", "-q", "--no-build", *target, *wanted], check=True)


def install_checkout():
    shutil.rmtree(CLONE, ignore_errors=True)
    shutil.copytree(ROOT, CLONE, ignore=shutil.ignore_patterns(".*", "__pycache__", "dist", "build"))
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    if wine("python", "-m", "pip", "install", "-q", "--force-reinstall", *offline, ".", folder=CLONE):
        sys.exit("pip could not install the checkout under Wine")


if __name__ == "__main__":
    for program, remedy in PROGRAMS.items():
        if not shutil.which(program):
            sys.exit(f"{program} is not on PATH; {remedy}")
    WINE |= {name: os.environ[name] for name in ("PATH", "HOME")}
    if not READY.exists():
        set_up_wine()
    install_packages()
    install_checkout()
    sys.exit(wine("python", "-m", "pytest", *sys.argv[1:], folder=CLONE))
