"""What is known about one device, and how that is written down."""

import difflib
import re
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Any, NamedTuple, Self

from precision_plugin.errors import SettingsError, did_you_mean

BACKENDS = ("cuda", "rocm", "mps", "xpu", "cpu", "other")


class SelfTestResult(StrEnum):
    """How a self-test ended. The values are stored in facts files."""

    PASSED = "passed"
    CRASHED = "crashed"
    WRONG = "wrong answer"
    TIMED_OUT = "timed out"
    OUT_OF_MEMORY = "out of memory"
    NOT_RUN = "not run"

    @property
    def rules_out(self) -> bool:
        return self in (SelfTestResult.CRASHED, SelfTestResult.WRONG)

    @property
    def conclusive(self) -> bool:
        return self.rules_out or self is SelfTestResult.PASSED


class Trial(NamedTuple):
    """The result of the self-test for one dtype."""

    dtype: str
    outcome: SelfTestResult
    detail: str = ""


@dataclass(frozen=True, kw_only=True)
class Facts:
    """None means unknown. The fields are described in docs/formats.md."""

    backend: str
    device_name: str = ""
    torch: str | None = None
    capability: tuple[int, int] | None = None
    arch: str | None = None
    arch_list: tuple[str, ...] | None = None
    cuda: str | None = None
    cublas: str | None = None
    cublas_mixed: bool | None = None
    cudnn: int | None = None
    cudnn_sdp_enabled: bool | None = None
    hip: str | None = None
    macos: str | None = None
    has_bfloat16_conversions: bool | None = None
    has_subgroup_matrix_multiply_accumulate: bool | None = None
    cpu_flags: tuple[str, ...] | None = None
    self_test: tuple[Trial, ...] = ()

    @classmethod
    def parse(cls, given: Any, where: str = "device") -> Self:
        """Check a description. Fields that no rule uses are passed over, unless they are typos."""
        if not isinstance(given, Mapping):
            raise SettingsError(f"{where} must be an object of facts, not {given!r:.60}.")
        values = {}
        for name, value in given.items():
            if name not in _READERS:
                absent = _READERS.keys() - given.keys()
                if near := difflib.get_close_matches(str(name).lower(), absent, 1, cutoff=0.78):
                    raise SettingsError(f"{where}.{name} is unknown. Did you mean {near[0]!r}?")
            elif value is not None:
                try:
                    values[name] = _READERS[name](value)
                except ValueError as error:
                    raise SettingsError(f"{where}.{name} is {value!r:.60}, but {error}") from None
        if values.get("backend") == "cuda" and "hip" in values:
            values["backend"] = "rocm"  # torch calls an AMD GPU "cuda"
        for name in ("backend", *_NEEDED.get(values.get("backend"), ())):
            if not values.get(name):
                raise SettingsError(f"{where}.{name} is missing.")
        return cls(**values)

    def to_dict(self) -> dict[str, Any]:
        known = asdict(self) | {"self_test": [t._asdict() for t in self.self_test] or None}
        return {name: value for name, value in known.items() if value is not None}

    @property
    def name(self) -> str:
        return self.device_name or self.arch or self.backend

    def summary(self) -> str:
        """Name the device and the libraries that compute on it."""
        libraries = {"torch": self.torch, "cuBLAS": self.cublas, "cuDNN": self.cudnn}
        known = ", ".join(f"{name} {each}" for name, each in libraries.items() if each)
        return f"{self.name} ({known})" if known else self.name


def version(text: str | None) -> tuple[int, ...]:
    """Return (2, 5, 0) for "2.5" or "2.5.0a0+nv24", and () for an unknown version."""
    match = re.match(r"(\d+)(?:\.(\d+))?(?:\.(\d+))?", text or "")
    return tuple(int(part or 0) for part in match.groups()) if match else ()


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("it must be a string.")
    return value.strip()


def _backend(value: Any) -> str:
    if (name := _text(value).lower()) not in BACKENDS:
        raise ValueError(f"it must be one of {', '.join(BACKENDS)}.{did_you_mean(name, BACKENDS)}")
    return name


def _version(value: Any) -> str:
    if not re.match(r"\d{1,3}(\.\d|$)", text := str(value).strip()):
        raise ValueError('it must be a version, such as "12.4.5".')
    return text


def _capability(value: Any) -> tuple[int, int]:
    text = ".".join(map(str, value)) if isinstance(value, list | tuple) else str(value).strip()
    if not (match := re.fullmatch(r"(\d{1,2})\.(\d)", text)):
        raise ValueError("it must be a major and a minor number, such as [9, 0].")
    return int(match[1]), int(match[2])


def _cudnn(value: Any) -> int:
    if not re.fullmatch(r"\d{4,7}", str(value)):
        raise ValueError("it must be what torch.backends.cudnn.version() returns, such as 90100.")
    return int(value)


def _flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError("it must be true or false.")
    return value


def _names(value: Any) -> tuple[str, ...]:
    if not isinstance(value, list | tuple) or not all(isinstance(each, str) for each in value):
        raise ValueError("it must be a list of strings.")
    return tuple(each.strip().lower() for each in value)


def read_trials(value: Any) -> tuple[Trial, ...]:
    try:
        trials = tuple(
            Trial(t["dtype"], SelfTestResult(t["outcome"]), str(t["detail"])) for t in value
        )
        if all(trial.dtype in ("bf16", "fp16") for trial in trials):
            return trials
    except (KeyError, TypeError, ValueError):
        pass
    raise ValueError("it must be as `precision-plugin probe --json` wrote it.")


_READERS: dict[str, Callable[[Any], Any]] = {
    "backend": _backend,
    "capability": _capability,
    "cudnn": _cudnn,
    "self_test": read_trials,
    **dict.fromkeys(["device_name", "arch"], _text),
    **dict.fromkeys(["arch_list", "cpu_flags"], _names),
    **dict.fromkeys(["torch", "cuda", "cublas", "hip", "macos"], _version),
    **dict.fromkeys(["cublas_mixed", "cudnn_sdp_enabled"], _flag),
    **dict.fromkeys(["has_bfloat16_conversions", "has_subgroup_matrix_multiply_accumulate"], _flag),
}

# Without these, a known fault could be missed in silence.
_NEEDED: dict[Any, tuple[str, ...]] = {
    "cuda": ("device_name", "capability"),
    "rocm": ("arch",),
    "mps": ("torch",),
}
