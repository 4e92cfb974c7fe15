"""Builds C programs with one set of headers or another, and runs them against the installed library."""

import re
import subprocess
from pathlib import Path

import turnout
from tests.releases import HERE

PACKAGE = Path(turnout.__file__).parent
HEADERS = PACKAGE / "include"
PROGRAMS = HERE / "programs"


def run(source, headers, folder):
    """What the program prints. dlpack.h always comes from the installed package."""
    program, library = folder / "program", PACKAGE / "lib"
    compile_ = [
        "cc",
        "-std=c11",
        "-Wall",
        "-Werror",
        f"-I{headers}",
        f"-I{HEADERS}",
        "-xc",
        "-",
        "-o",
        program,
    ]
    link = [f"-L{library}", f"-Wl,-rpath,{library}", "-lturnout"]
    subprocess.run([*compile_, *link], input=source, text=True, check=True)
    return subprocess.run([program], check=True, stdout=subprocess.PIPE, text=True).stdout


def layout_program(headers):
    """Prints where these headers' fields lie and what their constants are.

    It also declares their functions again, so that it does not build if one has changed or is gone.
    """
    text = "".join(path.read_text("utf-8") for path in sorted(headers.glob("turnout/*.h")))
    text = re.sub(r"(?s)/\*.*?\*/", "", text)
    lines = []
    for name, body in re.findall(r"typedef struct (\w+) \{([^}]*)\}", text):
        lines.append(f'printf("size {name} %zu\\n", sizeof({name}));')
        for kind, field in re.findall(r"\s*([^;]*?)\s+(\w+);", body):
            member = f"(({name}*)0)->{field}"
            lines.append(f'_Static_assert(_Generic(&{member}, {kind}*: 1, default: 0), "{name}.{field}");')
            lines.append(f'printf("offset {name}.{field} %zu\\n", offsetof({name}, {field}));')
    for constant in re.findall(r"(TURNOUT_\w+) =", text):
        lines.append(f'printf("value {constant} %d\\n", (int){constant});')
    for declaration, name in re.findall(r"(?m)^TURNOUT_API ([^(]*?(\w+)\([^;]*;)", text):
        lines += [declaration, f"function = (void (*)(void)){name};"]
    start = "#include <stdio.h>\n#include <turnout/turnout.h>\nvoid (*volatile function)(void);"
    return "\n".join([start, "int main(void) {", *lines, "}"])
