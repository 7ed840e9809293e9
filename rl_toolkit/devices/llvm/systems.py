"""The LLVM code that differs between processors and between operating systems."""

from typing import NamedTuple


class System(NamedTuple):
    """The definitions of the platform-specific functions that a module calls.

    Attributes:
        denormals: `i64 @flush_denormals()`, which returns the old mode, and `@restore_mode(i64)`.
        threads: `i1 @start_thread(ptr handle, ptr function, ptr argument)`, `@join_thread`,
            `@yield`.
    """

    denormals: str
    threads: str


_X86 = """
declare void @llvm.x86.sse.stmxcsr(ptr)
declare void @llvm.x86.sse.ldmxcsr(ptr)

define internal i64 @flush_denormals() #0 {
  %place = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %place)
  %found = load i32, ptr %place
  %flushing = or i32 %found, u0x8040  ; FTZ and DAZ
  store i32 %flushing, ptr %place
  call void @llvm.x86.sse.ldmxcsr(ptr %place)
  %mode = zext i32 %found to i64
  ret i64 %mode
}

define internal void @restore_mode(i64 %mode) #0 {
  %place = alloca i32
  %narrow = trunc i64 %mode to i32
  store i32 %narrow, ptr %place
  call void @llvm.x86.sse.ldmxcsr(ptr %place)
  ret void
}
"""
_ARM = """
declare i64 @llvm.read_volatile_register.i64(metadata)
declare void @llvm.write_register.i64(metadata, i64)

define internal i64 @flush_denormals() #0 {
  %found = call i64 @llvm.read_volatile_register.i64(metadata !{!"fpcr"})
  %flushing = or i64 %found, u0x1000000  ; FZ
  call void @restore_mode(i64 %flushing)
  ret i64 %found
}

define internal void @restore_mode(i64 %mode) #0 {
  call void @llvm.write_register.i64(metadata !{!"fpcr"}, i64 %mode)
  ret void
}
"""
_OTHER = """
define internal i64 @flush_denormals() #0 { ret i64 0 }
define internal void @restore_mode(i64 %mode) #0 { ret void }
"""
_POSIX = """
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_join(i64, ptr)
declare i32 @sched_yield()

define internal i1 @start_thread(ptr %handle, ptr %function, ptr %argument) #0 {
  %error = call i32 @pthread_create(ptr %handle, ptr null, ptr %function, ptr %argument)
  %started = icmp eq i32 %error, 0
  ret i1 %started
}

define internal void @join_thread(i64 %handle) #0 {
  call i32 @pthread_join(i64 %handle, ptr null)
  ret void
}

define internal void @yield() #0 {
  call i32 @sched_yield()
  ret void
}
"""
_WINDOWS = """
declare i64 @CreateThread(ptr, i64, ptr, ptr, i32, ptr)
declare i32 @WaitForSingleObject(i64, i32)
declare i32 @CloseHandle(i64)
declare i32 @SwitchToThread()

define internal i1 @start_thread(ptr %handle, ptr %function, ptr %argument) #0 {
  %made = call i64 @CreateThread(ptr null, i64 0, ptr %function, ptr %argument, i32 0, ptr null)
  store i64 %made, ptr %handle
  %started = icmp ne i64 %made, 0
  ret i1 %started
}

define internal void @join_thread(i64 %handle) #0 {
  call i32 @WaitForSingleObject(i64 %handle, i32 -1)  ; INFINITE
  call i32 @CloseHandle(i64 %handle)
  ret void
}

define internal void @yield() #0 {
  call i32 @SwitchToThread()
  ret void
}
"""


def system_of(triple: str) -> System:
    modes = {"x86_64": _X86, "aarch64": _ARM, "arm64": _ARM}
    denormals = modes.get(triple.partition("-")[0], _OTHER)
    return System(denormals, _WINDOWS if "windows" in triple else _POSIX)
