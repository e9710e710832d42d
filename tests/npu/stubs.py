"""Build stand-ins for the CANN libraries that torch_npu links against: `python stubs.py PACKAGE_FOLDER OUT_FOLDER`.

They report no device and do nothing else, which is enough for `import torch_npu`. Needs `cc` and `readelf`.
"""

import re
import subprocess
import sys
from pathlib import Path

CANN_LIBRARY = re.compile(r"\[(lib(?:acl|ascend|ge_|graph|hccl)\w*\.so)\]")
CANN_FUNCTION = re.compile(r"\bUND ((?:acl|rt[A-Z]|Msprof|Hccl)\w*)")
BODIES = {"aclrtGetDeviceCount": "(unsigned *count) { return *count = 0; }"}


def build(package, folder):
    loaded = [*package.glob("_C.*.so"), package / "lib" / "libtorch_npu.so", package / "lib" / "libtensorpipe.so"]
    command = ["readelf", "--wide", "--dynamic", "--dyn-syms", *loaded]
    imports = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    folder.mkdir(parents=True, exist_ok=True)
    source, library = folder / "cann.c", folder / "cann.so"
    functions = sorted(set(CANN_FUNCTION.findall(imports)))
    source.write_text("\n".join(f"int {name}{BODIES.get(name, '(void) { return 0; }')}" for name in functions))
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)
    for name in set(CANN_LIBRARY.findall(imports)):
        (folder / name).symlink_to(library.name)


if __name__ == "__main__":
    build(*map(Path, sys.argv[1:]))
