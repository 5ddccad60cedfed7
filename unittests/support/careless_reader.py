"""A dependent launch that never waits for the kernel before it, as some of FastDeploy's do not.

It starts as soon as that kernel lets it, so it shows whether a call does that too early.
"""

import functools
from ctypes import c_uint32, c_uint64

import numpy as np
from cuda.bindings import driver

from .driver import checked

THREADS = 128
ROUNDS = 8
LONG_WAIT = 20_000  # nanoseconds; several launches fit in it

# Both kernels have a thread for each word, and begin with the last words, which are written last.
_PTX = b"""
.version 8.0
.target sm_90
.address_size 64

.visible .entry copy(.param .u64 to, .param .u32 words, .param .u64 from) {
  .reg .pred outside;
  .reg .u32 index, block, width, thread, count, word;
  .reg .u64 base, address;
  mov.u32 block, %ctaid.x;
  mov.u32 width, %ntid.x;
  mov.u32 thread, %tid.x;
  mad.lo.u32 index, block, width, thread;
  ld.param.u32 count, [words];
  setp.ge.u32 outside, index, count;
  @outside ret;
  sub.u32 index, count, index;
  ld.param.u64 base, [from];
  mad.wide.u32 address, index, 4, base;
  ld.relaxed.gpu.u32 word, [address + -4];
  ld.param.u64 base, [to];
  mad.wide.u32 address, index, 4, base;
  st.u32 [address + -4], word;
}

// Releases the next kernel at once, and stores only after a wait.
.visible .entry fill(.param .u64 to, .param .u32 words, .param .u32 value, .param .u64 wait) {
  .reg .pred outside, early;
  .reg .u32 index, block, width, thread, count, word;
  .reg .u64 base, address, now, end;
  griddepcontrol.launch_dependents;
  mov.u64 now, %globaltimer;
  ld.param.u64 end, [wait];
  add.u64 end, end, now;
again:
  mov.u64 now, %globaltimer;
  setp.lt.u64 early, now, end;
  @early bra again;
  mov.u32 block, %ctaid.x;
  mov.u32 width, %ntid.x;
  mov.u32 thread, %tid.x;
  mad.lo.u32 index, block, width, thread;
  ld.param.u32 count, [words];
  setp.ge.u32 outside, index, count;
  @outside ret;
  sub.u32 index, count, index;
  ld.param.u64 base, [to];
  mad.wide.u32 address, index, 4, base;
  ld.param.u32 word, [value];
  st.u32 [address + -4], word;
}
"""


@functools.cache
def _kernel(name):
    text = np.frombuffer(_PTX + b"\0", np.uint8)
    module = checked(driver.cuModuleLoadData(text.ctypes.data))
    return checked(driver.cuModuleGetFunction(module, name.encode()))


def _launch(name, stream, to, words, *others, early=False):
    config, attribute = driver.CUlaunchConfig(), driver.CUlaunchAttribute()
    config.gridDimX, config.gridDimY, config.gridDimZ = -(-words // THREADS), 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = THREADS, 1, 1
    config.hStream = driver.CUstream(stream.value if stream else 0)
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = int(early)
    config.attrs, config.numAttrs = [attribute], 1
    arguments = c_uint64(to), c_uint32(words), *others
    values, types = tuple(each.value for each in arguments), tuple(map(type, arguments))
    checked(driver.cuLaunchKernelEx(config, _kernel(name), (values, types), 0))


def fill(stream, array, word, wait=0):
    _launch("fill", stream, array.value, array.nbytes // 4, c_uint32(word), c_uint64(wait))


def stale_reads(gpu, enqueue, out):
    """In how many of ROUNDS the reader sees another `out` than `enqueue(stream)` leaves.

    Only in a graph do launches follow each other closely enough. In every other round a slow
    kernel comes before the call, which shows a release that does not even wait for that one.
    """
    words = out.nbytes // 4
    seen, aside = gpu.blank((ROUNDS, words), np.uint32), gpu.blank(1, np.uint32)

    def one_round(stream, turn):
        fill(stream, out, 0xFFFFFFFF)
        fill(stream, aside, 0, LONG_WAIT * (turn % 2))
        enqueue(stream)
        to = seen.value + 4 * words * turn
        _launch("copy", stream, to, words, c_uint64(out.value), early=True)

    one_round(None, 0)  # kernels are loaded at their first launch
    gpu.run_as_graph(lambda stream: [one_round(stream, turn) for turn in range(ROUNDS)])
    final = out.read().ravel().view(np.uint8)[: 4 * words].view(np.uint32)
    assert (final != 0xFFFFFFFF).any(), "the call does not write this array"
    return int((seen.read() != final).any(axis=1).sum())
