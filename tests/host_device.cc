// A device for Paddle whose memory is the host's. Paddle treats it as it does an NPU: its tensors have another place,
// reading one copies it, and GradScaler is on. It has no kernels, so each op falls back to the CPU.
#include <cstdint>
#include <cstdlib>
#include <cstring>

#include "paddle/phi/backends/device_ext.h"

namespace {

constexpr size_t kAlignment = 512;
constexpr size_t kMemory = size_t{1} << 34;

// All work is done at once, so there is nothing to set up or to wait for.
template <typename... Arguments>
C_Status Succeed(Arguments...) {
  return C_SUCCESS;
}

// Paddle only asks that a stream or an event is not null.
template <typename Handle>
C_Status MakeHandle(const C_Device, Handle* handle) {
  static char token;
  *handle = reinterpret_cast<Handle>(&token);
  return C_SUCCESS;
}

template <size_t kValue, typename... Device>
C_Status Report(Device..., size_t* value) {
  *value = kValue;
  return C_SUCCESS;
}

C_Status ReportMemory(const C_Device, size_t* total, size_t* available) {
  *total = kMemory;
  *available = kMemory;
  return C_SUCCESS;
}

C_Status CurrentDevice(const C_Device device) {
  device->id = 0;
  return C_SUCCESS;
}

C_Status Allocate(const C_Device, void** block, size_t size) {
  return posix_memalign(block, kAlignment, size) == 0 ? C_SUCCESS : C_FAILED;
}

C_Status Release(const C_Device, void* block, size_t) {
  std::free(block);
  return C_SUCCESS;
}

C_Status Copy(const C_Device, void* target, const void* source, size_t size) {
  std::memmove(target, source, size);
  return C_SUCCESS;
}

C_Status CopyOnStream(const C_Device device, C_Stream, void* target, const void* source, size_t size) {
  return Copy(device, target, source, size);
}

}  // namespace

void InitPlugin(CustomRuntimeParams* params) {
  PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(params);
  static char name[] = "host";
  params->device_type = name;
  params->sub_device_type = name;

  C_DeviceInterface& device = *params->interface;
  std::memset(&device, 0, sizeof device);
  device.set_device = device.synchronize_device = Succeed;
  device.get_device = CurrentDevice;
  device.get_device_count = Report<1>;
  device.get_device_list = Report<0>;

  device.create_stream = MakeHandle;
  device.create_event = MakeHandle;
  device.destroy_stream = device.synchronize_stream = Succeed;
  device.destroy_event = device.query_event = device.synchronize_event = Succeed;
  device.record_event = device.stream_wait_event = Succeed;

  device.device_memory_allocate = device.host_memory_allocate = Allocate;
  device.device_memory_deallocate = device.host_memory_deallocate = Release;
  device.memory_copy_h2d = device.memory_copy_d2h = device.memory_copy_d2d = Copy;
  device.async_memory_copy_h2d = device.async_memory_copy_d2h = device.async_memory_copy_d2d = CopyOnStream;
  device.device_memory_stats = ReportMemory;
  device.device_min_chunk_size = Report<kAlignment, C_Device>;
}
