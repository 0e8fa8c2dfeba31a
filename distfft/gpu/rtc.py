"""What NVRTC and hiprtc have in common. Their functions differ in a prefix, and return a status before their result."""

from typing import Any

from distfft.errors import CallbackError, DistFFTError


class RuntimeCompiler:
    """The base of both implementations of `vendor.Compiler`."""

    options: tuple[str, ...]

    def __init__(self, rtc: Any, name: str, file_name: bytes) -> None:
        self._rtc, self._name, self._file_name = rtc, name, file_name

    def _function(self, name: str) -> Any:
        return getattr(self._rtc, self._name.lower() + name)

    def _call(self, name: str, *arguments: Any) -> Any:
        status, *results = self._function(name)(*arguments)
        if int(status):
            raise DistFFTError(f"{self._name.lower()}{name} failed: {status.name}")
        return results[0] if len(results) == 1 else results

    def _built(self, product: str, source: str, architecture: str, *options: str) -> bytes:
        given = [option.encode() for option in (*self.options, *options)]
        program = self._call("CreateProgram", source.encode(), self._file_name, 0, [], [])
        try:
            if int(self._function("CompileProgram")(program, len(given), given)[0]):
                log = self._fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
                raise CallbackError(f"{self._name} could not compile for {architecture}:\n{log}")
            return self._fetch(program, product)
        finally:
            self._destroy(program)

    def _fetch(self, program: Any, what: str) -> bytes:
        size = self._call(f"Get{what}Size", program)
        self._call(f"Get{what}", program, content := bytearray(size + 1))  # hiprtc may add a terminating zero
        return bytes(content[:size])

    def _destroy(self, program: Any) -> None:
        self._call("DestroyProgram", program)
