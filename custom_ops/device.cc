#include "device.h"

#include "paddle/phi/api/include/api.h"

#ifdef PADDLE_WITH_CUSTOM_DEVICE
#include "paddle/phi/api/include/context_pool.h"
#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/device_context.h"
#endif

#ifdef QGEMM_WITH_KERNELS
#include "current_gpu.h"
#endif

namespace qgemm::ops {

Tensor allocate(const Shape& shape, DataType dtype, const Tensor& beside) {
#ifdef PADDLE_WITH_CUSTOM_DEVICE
  // Where a plug-in has no kernel for it, paddle::empty allocates on the CPU and makes a blocking
  // copy, which a CUDA graph cannot capture.
  auto tensor = std::make_shared<phi::DenseTensor>();
  tensor->Resize(common::make_ddim(shape));
  paddle::experimental::DeviceContextPool::Instance()
      .Get(beside.place())
      ->Alloc(tensor.get(), dtype);
  return Tensor(std::move(tensor));
#else
  return paddle::experimental::empty(shape, dtype, beside.place());
#endif
}

#ifdef QGEMM_WITH_KERNELS

namespace {

bool is_cuda(const Tensor& x) {
  if (!x.is_custom_device()) return x.is_gpu();
  // A plug-in device may be any maker's, so ask CUDA whether the memory is its own.
  cudaPointerAttributes memory;
  return x.numel() == 0 || (cudaPointerGetAttributes(&memory, x.data()) == cudaSuccess &&
                            memory.type == cudaMemoryTypeDevice);
}

}  // namespace

Device::Device(const Tensor& x) : x_(x) {
  if (is_cpu()) return;
  require(is_cuda(x), "x must be on the CPU or on a CUDA device, got ", x.place());
  device_to_restore_ = select_gpu(x.place().GetDeviceId());
}

Device::~Device() {
  if (device_to_restore_ >= 0) cudaSetDevice(device_to_restore_);
}

void* Device::stream() const { return x_.stream(); }

void Device::copy_rows(void* to, int64_t to_pitch, const void* from, int64_t from_pitch,
                       int64_t width, int64_t rows) const {
  const auto kind = cudaMemcpyDeviceToDevice;
  const auto on = static_cast<cudaStream_t>(stream());
  // A 2D copy limits its pitch to 2 GB, which a whole weight taken as one row may exceed.
  check(rows == 1 ? cudaMemcpyAsync(to, from, width, kind, on)
                  : cudaMemcpy2DAsync(to, to_pitch, from, from_pitch, width, rows, kind, on),
        "copying a misaligned tensor");
}

#else

Device::Device(const Tensor& x) : x_(x) {
  if (is_cpu()) return;
  fail(Error::kRuntime, "x is on ", x.place(),
       ", but this build of paddle-qgemm is CPU-only: put nvcc (CUDA 12.6 or later) on PATH and "
       "install it again, or use CPU tensors");
}

Device::~Device() = default;
void* Device::stream() const { return nullptr; }
void Device::copy_rows(void*, int64_t, const void*, int64_t, int64_t, int64_t) const {}

#endif

}  // namespace qgemm::ops
