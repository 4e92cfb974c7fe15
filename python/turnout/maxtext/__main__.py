"""`python -m turnout.maxtext CONFIG [SETTING=VALUE ...]` is MaxText's pre-training command, on turnout."""

import runpy

from turnout.maxtext import _private, enable

if __name__ == "__main__":
    enable()
    runpy.run_module(_private.TRAINER, run_name="__main__", alter_sys=True)
