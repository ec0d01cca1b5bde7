"""A small virtual environment whose one package, `probe_lib`, real installers can upgrade."""

import subprocess
import sys
import zipfile
from pathlib import Path

USES_IT = """\
import os, runpy, subprocess, probe_lib
by_tool = subprocess.check_output([os.environ.get("TOOL", "true")], text=True).strip()
os.environ["VERSIONS"] = f"{probe_lib.VERSION} {by_tool}".strip()
runpy.run_path("plain.py")
"""


class Environment:
    def __init__(self, folder):
        self.path, self.python = folder, folder / "bin/python"
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
        self.install(1)
        (self.module,) = folder.glob("lib/*/site-packages/probe_lib.py")

    def _wheel(self, version):
        path = self.path.parent / f"probe_lib-{version}.0-py3-none-any.whl"
        info = f"probe_lib-{version}.0.dist-info"
        files = {
            "probe_lib.py": f"VERSION = {version}\ndef main(): print(VERSION)\n",
            f"{info}/METADATA": f"Metadata-Version: 2.1\nName: probe-lib\nVersion: {version}.0\n",
            f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            f"{info}/entry_points.txt": "[console_scripts]\nprobe-tool = probe_lib:main\n",
        }
        files[f"{info}/RECORD"] = "".join(f"{name},,\n" for name in [*files, f"{info}/RECORD"])
        with zipfile.ZipFile(path, "w") as wheel:
            for name, text in files.items():
                wheel.writestr(name, text)
        return path

    def install(self, version, installer="uv"):
        uv = [Path(sys.executable).with_name("uv"), "--no-cache", "--offline", "pip", "install"]
        command = {
            "uv": [*uv, "--python", self.python],
            "pip": [sys.executable, "-m", "pip", "--python", self.python, "install", "--no-index"],
        }[installer]
        subprocess.run([*command, "--quiet", "--upgrade", self._wheel(version)], check=True)


def versions_seen(run):
    return [seen["env"]["VERSIONS"] for seen in run.seen]
