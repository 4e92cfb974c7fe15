"""The plug-in for vLLM, which finds it through an entry point. One setting switches it on:

    VLLM_USE_TURNOUT=1 vllm serve openai/gpt-oss-20b

The routed experts then run on turnout, from the weights as vLLM has loaded them. A layer that turnout cannot
take stays with vLLM, and the log says why.
"""

import functools
import logging
import os

import turnout

__all__ = ["register"]

_SETTING = "VLLM_USE_TURNOUT"
_OLDEST, _NEWEST = (0, 26), (0, 36)


def register() -> None:
    """What vLLM calls in each of its processes. Without `VLLM_USE_TURNOUT=1` it changes nothing."""
    value = os.environ.get(_SETTING, "")
    if value not in ("", "0", "1"):
        raise ValueError(f"turnout.vllm: {_SETTING} must be 0 or 1, got {value!r}")
    if value == "1":
        _switch_on()


@functools.cache
def _switch_on() -> None:
    import vllm

    from turnout.vllm import _private

    log = logging.getLogger(_private.LOGGER)
    if not _OLDEST <= vllm.__version_tuple__[:2] <= _NEWEST:
        tested = " to ".join(f"{major}.{minor}" for major, minor in (_OLDEST, _NEWEST))
        log.warning(
            "turnout: all layers stay with vLLM %s, since only %s are tested", vllm.__version__, tested
        )
    elif missing := _private.missing():
        log.warning("turnout: all layers stay with vLLM %s, which lacks %s", vllm.__version__, missing[0])
    else:
        from turnout.vllm._choice import choose_method

        # vLLM hashes the settings that it knows into the key of its compiled graphs. Those of its own
        # kernels may pad the rows, so they must not be reused.
        _private.settings[_SETTING] = lambda: turnout.__version__
        _private.wrap_choice_of_method(choose_method)
