#include "torch_cuda.hpp"

#include <dlfcn.h>
#include <torch/csrc/stable/accelerator.h>

#include <cstdint>
#include <string>

#include "octavo/error.hpp"

namespace octavo::binding {
namespace {

template <class... Arguments>
class Function {
 public:
  explicit Function(const char* name) {
    void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    void* address = library != nullptr ? dlsym(library, name) : nullptr;
    if (address == nullptr) throw DeviceError(std::string("PyTorch does not provide ") + name);
    call_ = reinterpret_cast<decltype(call_)>(address);
  }

  AOTITorchError operator()(Arguments... arguments) const { return call_(arguments...); }

 private:
  AOTITorchError (*call_)(Arguments...) = nullptr;
};

struct Functions {
  Function<std::int32_t, void**> get_stream{"aoti_torch_get_current_cuda_stream"};
  Function<std::uint64_t, void**> allocate{"aoti_torch_cuda_caching_allocator_raw_alloc"};
  Function<void*> release{"aoti_torch_cuda_caching_allocator_raw_delete"};
};

const Functions& functions() {
  static const Functions found;
  return found;
}

}  // namespace

void* current_stream(int device_index) {
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(functions().get_stream(device_index, &stream));
  return stream;
}

void ReturnToAllocator::operator()(std::byte* memory) const { functions().release(memory); }

DeviceMemory try_allocate(int device_index, std::size_t bytes) {
  void* memory = nullptr;
  if (device_index != torch::stable::accelerator::getCurrentDeviceIndex() ||
      functions().allocate(bytes, &memory) != AOTI_TORCH_SUCCESS) {
    return nullptr;
  }
  return DeviceMemory(static_cast<std::byte*>(memory));
}

}  // namespace octavo::binding
