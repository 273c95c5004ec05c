// Lets a build of torch that has no accelerator hold tensors that are labelled as an accelerator's.
#include <Python.h>

#include <ATen/core/TensorBase.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/MPSHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <atomic>

PyObject* THPVariable_Wrap(const at::TensorBase& tensor);

namespace {

c10::DeviceIndex current = 0;
c10::DeviceType accelerator = c10::kCUDA;
std::atomic<int64_t> allocated{0};

template <c10::DeviceType Kind>
struct Guard final : c10::impl::NoOpDeviceGuardImpl<Kind> {
  c10::Device getDevice() const override { return {Kind, current}; }
  c10::Stream getStream(c10::Device device) const noexcept override { return c10::Stream(c10::Stream::DEFAULT, device); }
  c10::DeviceIndex deviceCount() const noexcept override { return 2; }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
};

// The autograd engine asks these which accelerator there is.
template <c10::DeviceType Kind, typename Interface>
struct Hooks final : Interface {
  bool isBuilt() const override { return accelerator == Kind; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return false; }
  void init() const override {}
};

template <c10::DeviceType Kind, typename Interface>
void pretend(const Interface& hooks) {
  c10::impl::device_guard_impl_registry[int(Kind)].store(new Guard<Kind>());
  static_assert(sizeof(Hooks<Kind, Interface>) == sizeof(Interface));
  new (const_cast<Interface*>(&hooks)) Hooks<Kind, Interface>();
}

struct Memory {
  c10::Storage host;
  int64_t counted;
};

void release(void* context) {
  auto* memory = static_cast<Memory*>(context);
  allocated -= memory->counted;
  delete memory;
}

PyObject* like(c10::TensorImpl* tensor, c10::Storage storage, c10::DispatchKey key) {
  auto made = c10::make_intrusive<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), tensor->dtype());
  made->set_sizes_and_strides(tensor->sizes(), tensor->strides(), tensor->storage_offset());
  return THPVariable_Wrap(at::TensorBase(std::move(made)));
}

// Only views get this far, and the CPU's kernels make them for any device.
void as_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.callBoxedForDispatchKey(c10::DispatchKey::CPU, *stack);
}

}  // namespace

TORCH_LIBRARY_IMPL(_, CUDA, library) { library.fallback(torch::CppFunction::makeFromBoxedFunction<&as_on_cpu>()); }
TORCH_LIBRARY_IMPL(_, MPS, library) { library.fallback(torch::CppFunction::makeFromBoxedFunction<&as_on_cpu>()); }

extern "C" {

void install() {
  pretend<c10::kCUDA>(at::detail::getCUDAHooks());
  pretend<c10::kMPS>(at::detail::getMPSHooks());
}

void set_accelerator(bool is_cuda) { accelerator = is_cuda ? c10::kCUDA : c10::kMPS; }
void set_current(int index) { current = index; }
int get_current() { return current; }
int64_t get_allocated() { return allocated; }

// The same memory, labelled as the device's. It counts as allocated until the last view of it is gone.
PyObject* to_device(c10::TensorImpl* tensor, bool is_cuda, int index) {
  const auto& host = tensor->storage();
  auto* memory = new Memory{host, int64_t(host.nbytes())};
  allocated += memory->counted;
  c10::DataPtr data(host.mutable_data(), memory, release, c10::Device(is_cuda ? c10::kCUDA : c10::kMPS, index));
  c10::Storage storage(c10::Storage::use_byte_size_t(), host.nbytes(), std::move(data));
  return like(tensor, std::move(storage), is_cuda ? c10::DispatchKey::CUDA : c10::DispatchKey::MPS);
}

PyObject* to_host(c10::TensorImpl* tensor) {
  return like(tensor, static_cast<Memory*>(tensor->storage().data_ptr().get_context())->host, c10::DispatchKey::CPU);
}
}
