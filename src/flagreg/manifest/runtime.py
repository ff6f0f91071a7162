"""`device.runtime`: the vendor's library, from which flagreg makes the PyTorch device."""

from typing import Annotated

from pydantic import Field, StrictStr

from flagreg.manifest.base import Model, Name, NonEmpty, one_of

REQUIRED = ("GetDeviceCount", "SetDevice", "Malloc", "Free", "Memcpy", "DeviceSynchronize")
OPTIONAL = (
    *("MemcpyAsync", "Memset", "MemGetInfo", "MallocHost", "HostAlloc", "FreeHost"),
    *("StreamCreate", "StreamCreateWithFlags", "StreamSynchronize", "StreamQuery"),
    *("StreamWaitEvent", "EventCreate", "EventCreateWithFlags", "EventDestroy", "EventRecord"),
    *("EventSynchronize", "EventQuery", "EventElapsedTime", "GetLastError", "GetErrorString"),
)
"""With `REQUIRED`, the functions of `compat/device/runtime.h`."""

TORCH_DEVICES = (
    *("cpu", "cuda", "hip", "hpu", "ipu", "lazy", "maia", "meta", "mkldnn", "mps", "mtia"),
    *("fpga", "ideep", "opencl", "opengl", "privateuseone", "ve", "vulkan", "xla", "xpu"),
)
"""The names that `torch.device` has given out already."""

_known_function, _function_schema = one_of("function", (*REQUIRED, *OPTIONAL))


class Runtime(Model):
    """A library with the functions of CUDA's runtime, under another prefix."""

    library: NonEmpty = Field(description="A name for the loader, or a path from this file.")
    prefix: StrictStr = Field(description="What its functions start with, as in `acmeMalloc`.")
    symbols: dict[Annotated[StrictStr, _known_function, _function_schema], Name] = Field(
        {}, description="The whole names of single functions, as in Malloc = `acmeAllocate`."
    )

    def symbol(self, function: str) -> str:
        return self.symbols.get(function, self.prefix + function)
